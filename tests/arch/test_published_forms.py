"""The newest families as they are published or trained, beyond their test checkpoints."""

import json
from itertools import chain

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    assert_same,
    copy_case,
    dist_tensors,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    read_json,
)
from unshard.converters.configs import run_args
from unshard.converters.configs.compare_with_run import disagreements
from unshard.registry import convert, to_megatron
from unshard.registry.lookup import spec_for


def config_of(case):
    return read_json(folder_of(case) / "expected" / "config.json")


def folder_with(path, config, tensors):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors, path / "model.safetensors")
    return path


def test_deepseek_v4s_published_config_means_what_transformers_writes():
    written = config_of("text-deepseekv4-ep2-mtp")
    published = {k: v for k, v in written.items() if not k.endswith(("layer_types", "_rates"))}
    published |= {"compress_ratios": [4, 128, 0], "num_hash_layers": 1}
    assert spec_for(published).links(published) == spec_for(written).links(written)


def with_text_fields(case, tmp_path, fields):
    config = config_of(case)
    config.get("text_config", config).update(fields)
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path / "config.json"


V4, QWEN4 = "text-deepseekv4-ep2-mtp", "vision-qwen4exp-bridge-tp2-ep2"
GLIMMER, INKLING = "vision-museglimmer-bridge-tp2", "vision-inkling2-bridge-tp2-ep2"
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
ROPE = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("case", "fields", "words"),
    [
        (V4, {"rope_parameters": {"main": ROPE, "compress": YARN | {"factor": 2}}}, "rope_scaling"),
        (V4, {"rope_parameters": None, "rope_scaling": YARN | {"beta_fast": 8}}, "rope_scaling"),
        (V4, {"rope_parameters": None}, "rope_scaling"),
        (V4, {"partial_rotary_factor": 0.25}, "qk_pos_emb_head_dim"),
        (QWEN4, {"output_gate_type": None}, "output_gate_activation"),
        (QWEN4, {"indexer_budget": 8}, "indexer_budget"),
        (QWEN4, {"indexer_compress_ratio": 4}, "indexer_compress_ratio"),
        (GLIMMER, {"qk_scale_factor": 2.0}, "softmax_scale"),
        (GLIMMER, {"output_multiplier": 0.5}, "output_multiplier"),
        (INKLING, {"mlp_up_softcap": 7.0}, "mlp_up_softcap"),
        (INKLING, {"unpadded_vocab_size": 37}, "unpadded_vocab_size"),
        ("vision-musespark-bridge-tp2-ep2", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        (
            "vision-glm5next-bridge-tp2-ep2",
            {"linear_attn_config": None, "linear_lower_bound": -3.0},
            "kda_lower_bound",
        ),
        (
            "vision-minimaxm3-bridge-tp2-ep2",
            {"rope_parameters": ROPE | {"rope_theta": 5e6}},
            "partial_rotary_factor",
        ),
        (
            "text-beam-tp2-ep2",
            {"rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE}},
            "no_rope_freq",
        ),
    ],
)
def test_a_config_that_fits_the_tensors_but_not_the_run_is_refused(
    tmp_path, refused, case, fields, words
):
    config = with_text_fields(case, tmp_path, fields)
    refused(folder_of(case) / "ckpt", "--hf-config", config, words=words)


def test_deepseek_v4s_yarn_is_the_runs_in_the_published_form_too(tmp_path, out):
    config = with_text_fields(V4, tmp_path, {"rope_parameters": None, "rope_scaling": YARN})
    convert(folder_of(V4) / "ckpt", out, hf_config=config)
    assert_same(load_tensors(out), expected(V4))


@pytest.mark.parametrize(
    "args",
    [{"rotary_base": 10000}, {"multi_latent_attention": True, "rotary_scaling_factor": 40}],
)
def test_deepseek_v4s_yarn_is_the_configs_where_the_run_does_not_show_it(args):
    config = config_of(V4)
    assert not list(disagreements(spec_for(config), config, run_args.from_args(args)))


@pytest.mark.parametrize(("length", "with_base"), [(7, True), (2, True), (4, False)])
def test_kimis_a_log_is_as_long_as_the_bases_or_else_one_head(tmp_path, out, length, with_base):
    case, name = "vision-kimik3-bridge-tp2-ep2", "language_model.model.layers.0.self_attn.A_log"
    tensors = expected(case)
    tensors[name] = np.pad(tensors[name][:2], (0, length - 2))
    source = folder_with(tmp_path / "hf", config_of(case), tensors)
    to_megatron(source, tmp_path / "ckpt")
    convert(tmp_path / "ckpt", out, base=source if with_base else None)
    assert_same(load_tensors(out), tensors)


@pytest.mark.parametrize(
    "case",
    ["text-deepseekv4-swift-ep2", "vision-qwen4exp-swift-tp2-ep2", "vision-kimik3-bridge-tp2-ep2"],
)
def test_what_a_producer_does_not_save_needs_the_base(refused, case):
    refused(folder_of(case) / "ckpt", "--hf-config", folder_of(case) / "hf", words="--base")


@pytest.mark.slow
def test_steps_gate_rows_are_refused_once_training_has_made_their_copies_differ(tmp_path, refused):
    from torch.distributed import checkpoint

    case = copy_case("text-step35-tp2-ep2-mtp", tmp_path)
    state, folder = dist_tensors(case / "ckpt"), case / "ckpt" / "iter_0000000"
    # The first group has 16 query rows, and then 8 copies of the first head's gate row.
    state["decoder.layers.0.self_attention.linear_qkv.weight"][16 + 7, 0] += 0.25
    for file in folder.glob("*.distcp"):
        file.unlink()
    checkpoint.save(state, checkpoint_id=folder, no_dist=True)
    refused(case / "ckpt", "--hf-config", case / "hf", words="linear_qkv")


def test_step_3_7_without_its_mtp_layers_has_no_entries_for_them(tmp_path, out):
    case = copy_case("vision-step37-bridge-tp2-ep2", tmp_path)
    text = config_of(case.name)["text_config"]
    lists = ("layer_types", "rope_theta", "partial_rotary_factors")
    padded = {name: text[name] + text[name][-1:] * 3 for name in lists}
    edit_json(case / "hf/config.json", text_config=text | padded | {"num_nextn_predict_layers": 3})
    convert(case / "ckpt", out, hf_config=case / "hf")
    written = read_json(out / "config.json")["text_config"]
    assert {name: written[name] for name in lists} == {name: text[name] for name in lists}


def test_mimos_published_qkv_has_a_group_for_each_global_kv_head():
    config = config_of("peer-mimov2-mtp-swift") | {"attention_projection_layout": "fused_qkv"}
    name = "model.layers.0.self_attn.qkv_proj.weight"
    links = [link for link in spec_for(config).links(config) if link.hf == name]
    moves = {to: at for link in links for at, to in zip(chain(*link.take), link.put)}
    # This sliding layer has four groups in Megatron, of 6 query, 6 key and 4 value rows each.
    q, k, v = np.split(np.arange(64).reshape(4, 16), [6, 12], axis=1)
    wanted = np.concatenate([part.reshape(2, -1) for part in (q, k, v)], axis=1)
    assert [moves[row] for row in range(64)] == wanted.ravel().tolist()


def test_ernie_vls_flat_config_has_the_same_language_model():
    nested = config_of("vision-ernie45vl-bridge-tp2-ep2")
    flat = nested | nested["text_config"] | {"model_type": "ernie4_5_moe_vl"}
    flat |= {"moe_num_experts": [4, 4], "moe_layer_start_index": [1, 1]}
    del flat["text_config"], flat["mlp_layer_types"]
    assert spec_for(flat).links(flat) == spec_for(nested).links(nested)


def test_a_published_embedding_model_goes_to_megatron_and_back_without_a_head(tmp_path, out):
    case = "peer-qwen3embedding-swift"
    config = config_of(case) | {"architectures": ["Qwen3ForCausalLM"]}
    bare = {name.removeprefix("model."): tensor for name, tensor in expected(case).items()}
    to_megatron(folder_with(tmp_path / "hf", config, bare), tmp_path / "ckpt")
    convert(tmp_path / "ckpt", out)
    assert read_json(out / "config.json")["architectures"] == ["Qwen3Model"]
    assert_same(load_tensors(out), expected(case))


def test_a_missing_head_alone_makes_no_embedding_model(tmp_path, refused):
    case = copy_case("peer-qwen3embedding-swift", tmp_path)
    edit_json(case / "expected/config.json", architectures=["Qwen3ForCausalLM"])
    refused(case / "ckpt", "--hf-config", case / "expected", words="Qwen3Model")


def test_a_tower_that_ms_swift_wraps_is_not_taken_for_bridges(tmp_path, out):
    source = folder_of("vision-glm45v-bridge-tp2-ep2") / "expected"
    to_megatron(source, tmp_path / "ckpt", producer="swift", layout="bare")
    for record in ("transformer_config.json", "unshard.json"):
        (tmp_path / "ckpt" / record).unlink(missing_ok=True)
    convert(tmp_path / "ckpt", out, hf_config=source)
    assert_same(load_tensors(out), load_tensors(source))


@pytest.mark.slow
def test_transformers_loads_an_embedding_model_whole(out):
    from transformers import AutoModel

    case = folder_of("peer-qwen3embedding-swift")
    convert(case / "ckpt", out, hf_config=case / "expected")
    model, info = AutoModel.from_pretrained(out, output_loading_info=True)
    assert type(model).__name__ == "Qwen3Model"
    assert not any(info.values())
