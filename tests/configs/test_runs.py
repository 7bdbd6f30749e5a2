"""What a run recorded: unknown is not off, and a flag may never have reached the model."""

import json
from argparse import Namespace
from math import log

import pytest

from support.corpus import (
    assert_converted,
    case_args,
    copy_case,
    edit_json,
    folder_of,
    load_tensors,
    read_json,
)
from support.folders import model_folder
from unshard.converters.configs import run_args
from unshard.converters.configs.derive import derive_config
from unshard.converters.findings import Findings
from unshard.registry import get_spec, to_megatron
from unshard.registry.api.open import open_save

VERL = "megatron-dist-qwen2-tied-tp2-pp2"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def derived(cli, out, case, *flags):
    summary = cli("convert", folder_of(case) / "ckpt", out, *(flags or case_args(case))).out
    return read_json(out / "config.json"), summary


def with_args(tmp_path, case=VERL, **args):
    import torch

    source = copy_case(case, tmp_path) / "ckpt"
    (metadata,) = source.rglob(".metadata")
    torch.save({"args": Namespace(**args)}, metadata.with_name("common.pt"))
    return source


def with_fields(tmp_path, case, **fields):
    source = copy_case(case, tmp_path) / "ckpt"
    (source / "transformer_config.json").write_text(json.dumps(fields))
    return source


@pytest.mark.slow
def test_arguments_that_do_not_speak_of_rope_scaling_accept_any(cli, tmp_path, out):
    source = with_args(tmp_path, rope_scaling=None, rotary_base=500000)
    edit_json(source / "huggingface/config.json", rope_parameters=YARN | {"rope_theta": 5e5})
    cli("convert", source, out)
    assert read_json(out / "config.json")["rope_scaling"] == YARN


@pytest.mark.slow
def test_arguments_that_switch_rope_scaling_off_refuse_it(refused, tmp_path):
    source = with_args(tmp_path, use_rope_scaling=False, rotary_base=500000)
    edit_json(source / "huggingface/config.json", rope_parameters=YARN | {"rope_theta": 5e5})
    refused(source, words=["yarn", "default"])


@pytest.mark.parametrize(("factor", "status"), [(8.0, 0), (32.0, 0), (16.0, 2)])
def test_a_factor_that_may_not_have_applied_accepts_either_value(
    cli, tmp_path, out, factor, status
):
    case = copy_case("run-lm-llama3-ignored-rope-factor", tmp_path)
    rope = read_json(case / "hf/config.json")["rope_parameters"] | {"factor": factor}
    edit_json(case / "hf/config.json", drop=["rope_scaling"], rope_parameters=rope)
    said = cli("convert", case / "ckpt", out, "--hf-config", case / "hf", status=status)
    assert ("factor" in said.err) == bool(status)


def test_and_deriving_takes_the_likelier_and_says_so(cli, out):
    config, summary = derived(cli, out, "run-lm-llama3-ignored-rope-factor", "--arch", "llama")
    assert config["rope_scaling"]["factor"] == 8
    assert "rope_scaling_factor is 32" in summary


def test_a_yarn_run_refuses_a_config_without_it(refused, tmp_path):
    case = copy_case("run-lm-llama-yarn", tmp_path)
    config = case / "expected/config.json"
    theta = read_json(config)["rope_parameters"]["rope_theta"]
    edit_json(config, drop=["rope_scaling"], rope_parameters={"rope_theta": theta})
    refused(case / "ckpt", "--hf-config", config, words="yarn")


def test_yarns_rounding_is_compared(refused, tmp_path):
    fields = {"yarn_rotary_scaling_factor": 4.0, "yarn_correction_range_round_to_int": False}
    source = with_fields(tmp_path, VERL, position_embedding_type="yarn", **fields)
    edit_json(source / "huggingface/config.json", rope_parameters=YARN | {"rope_theta": 5e5})
    refused(source, words="truncate")


def test_latent_attention_that_scales_its_scores_without_yarn_is_refused(refused, tmp_path):
    fields = {"rope_type": "rope", "rotary_scaling_factor": 40, "mscale_all_dim": 1.0}
    case = "megatron-dist-deepseekv3-ep2"
    source = with_fields(tmp_path, case, multi_latent_attention=True, **fields)
    refused(source, words=["mscale_all_dim", f"{(0.1 * log(40) + 1) ** 2:.3f}"[:4]])


def test_a_window_on_every_other_layer_is_no_window_on_all(refused, tmp_path):
    case = "megatron-dist-mistral-old-mcore"
    source = with_fields(tmp_path, case, num_layers=2, window_size=[7, 0], window_attn_skip_freq=2)
    flags = case_args(case)
    refused(source, *flags, words="window_attn_skip_freq")


def test_a_sinkhorn_router_does_not_renormalise(cli, out):
    assert derived(cli, out, "run-lm-qwen3moe-sinkhorn")[0]["norm_topk_prob"] is False


def test_a_derived_config_has_what_serving_engines_read(cli, out):
    config, _ = derived(cli, out, "run-bridge-import-deepseekv3")
    fields = "topk_method", "scoring_func", "moe_layer_freq"
    assert [config[name] for name in fields] == ["noaux_tc", "sigmoid", 1]


def test_an_unrecorded_activation_is_the_familys_and_says_so(cli, out):
    config, summary = derived(cli, out, "run-verl091-qwen3-no-config")
    assert config["hidden_act"] == "silu"
    assert "does not record its activation" in summary


def test_the_runs_tokenizer_comes_along_and_gives_the_token_ids(cli, out):
    config, _ = derived(cli, out, "run-lm-llama-hf-tokenizer")
    tokenizer = read_json(out / "tokenizer.json")
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    assert config["eos_token_id"] == ids[read_json(out / "tokenizer_config.json")["eos_token"]]


@pytest.mark.slow
def test_torch_fsdp2_inside_megatron_is_refused_by_name(refused, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from support import megatron
    from support.families import TINY
    from support.ranks import run_ranks

    def save():
        megatron.init_parallel()
        (model,) = megatron.build_model(TINY["mistral"])
        megatron.save_dist(
            [fully_shard(model, mesh=init_device_mesh("cpu", (2,)))], tmp_path / "in"
        )

    run_ranks(2, save)
    (tmp_path / "in/config.json").write_text(json.dumps(TINY["mistral"]))
    refused(tmp_path / "in", words=["--use-torch-fsdp2", "out of order"])


def test_interleaved_glu_that_bridge_undid_on_saving_converts(cli, tmp_path, out):
    source = copy_case(VERL, tmp_path) / "ckpt"
    (source / "run_config.yaml").write_text("model: {moe_mlp_glu_interleave_size: 32}")
    assert "undo that on saving" in cli("convert", source, out).out
    assert_converted(out, VERL)


@pytest.mark.parametrize("centred", [False, True])
def test_the_note_on_norms_names_the_side_that_is_zero_centred(cli, tmp_path, out, centred):
    case = copy_case("text-gemma2-tp2", tmp_path)
    for stale in case.rglob("run_config.yaml"):
        stale.unlink()
    (metadata,) = case.rglob(".metadata")
    fields = {"layernorm_zero_centered_gamma": centred}
    metadata.with_name("transformer_config.json").write_text(json.dumps(fields))
    flags = "--hf-config", case / "expected", "--producer", "bridge"
    summary = cli("convert", case / "ckpt", out, *flags).out
    got, stored = (load_tensors(f)["model.norm.weight"] for f in (out, case / "expected"))
    assert (got == (stored.astype("f4") - (not centred)).astype(got.dtype)).all()
    assert ("norms are plain scales and HF's zero-centred" in summary) == (not centred)


@pytest.mark.parametrize("depth", [{}, {"num_layers": 4}])
def test_layers_without_rope_are_refused_even_where_the_depth_is_unknown(refused, tmp_path, depth):
    refused(with_fields(tmp_path, VERL, no_rope_freq=2, **depth), words="no_rope_freq")


DEEPSEEK, QWEN_MOE = "megatron-dist-deepseekv3-ep2", "megatron-dist-qwen3moe-ep2-tp2"


@pytest.mark.parametrize(
    ("case", "run", "written"),
    [
        (DEEPSEEK, {"moe_router_topk_scaling_factor": None}, {"routed_scaling_factor": 1.0}),
        (
            DEEPSEEK,
            {"moe_router_num_groups": 4, "moe_router_group_topk": 3},
            {"n_group": 4, "topk_group": 3},
        ),
        (DEEPSEEK, {"moe_router_num_groups": 2, "moe_router_group_topk": None}, {"n_group": 1}),
        (QWEN_MOE, {"moe_router_pre_softmax": True}, {"norm_topk_prob": False}),
        (QWEN_MOE, {"moe_router_pre_softmax": False}, {"norm_topk_prob": True}),
    ],
)
def test_the_config_gets_the_routing_that_the_run_had(cli, tmp_path, out, case, run, written):
    source = with_fields(tmp_path, case, **run)
    cli("convert", source, out, *case_args(case))
    config = read_json(out / "config.json")
    assert {field: config[field] for field in written} == written
    assert_converted(out, case)
    cli("verify", out, "--source", source)


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        (QWEN_MOE, "moe_router_topk_scaling_factor", 2.0),
        ("text-qwen35moe-ep2-mtp", "moe_router_pre_softmax", True),
        ("text-deepseekv2-tp2", "moe_router_pre_softmax", False),
    ],
)
def test_routing_that_hf_cannot_express_is_refused(refused, tmp_path, case, setting, value):
    source = with_fields(tmp_path, case, **{setting: value})
    for recorded in source.rglob("run_config.yaml"):
        recorded.unlink()
    refused(source, *case_args(case), words=[setting, "--allow-mismatch"])


@pytest.mark.parametrize(("before", "written"), [(7, 8), (8, 9), (9, None)])
def test_a_window_that_is_one_token_off_follows_the_run(cli, tmp_path, out, before, written):
    case = "megatron-dist-mistral-old-mcore"
    source = with_fields(tmp_path, case, window_size=[before, 0])
    edit_json(config := source.parent / "expected" / "config.json", sliding_window=8)
    cli("convert", source, out, "--hf-config", config, status=0 if written else 2)
    assert not written or read_json(out / "config.json")["sliding_window"] == written


def test_a_feature_that_a_users_spec_does_not_name_is_refused(refused, tmp_path):
    spec = tmp_path / "spec.json"
    spec.write_text(json.dumps({"extends": "qwen3_moe", "name": "mine"}))
    source = with_fields(tmp_path, QWEN_MOE, final_logit_softcapping=30.0)
    refused(source, *case_args(QWEN_MOE), "--spec", spec, words="final_logit_softcapping")


def test_two_layers_a_block_need_no_recorded_pattern(cli, tmp_path, out):
    case = "text-qwen35-hybrid-tp2"
    source = with_fields(tmp_path, case, num_layers=6, linear_attention_freq=[1, 0, 0, 0, 1, 0])
    next(source.rglob("run_config.yaml")).unlink()
    cli("convert", source, out, *case_args(case), "--producer", "bridge")
    assert_converted(out, case)


@pytest.mark.parametrize("pattern", ["*-|*E/*E", "*-*E"])
def test_a_hybrid_models_lists_are_counted_in_blocks(pattern):
    lists = {"no_rope_freq": [0, 0, 1, 0], "window_attn_skip_freq": [1, 0, 0, 0]}
    fields = {"hybrid_layer_pattern": pattern, "num_layers": 4, "window_size": [4, 0]}
    run = run_args.from_fields(fields | lists)
    assert (run["num_layers"], run["dense_layers"]) == (2, [0])
    assert (run["no_rope_freq"], run["full_attention_layers"]) == ([0, 1], [1])


def test_ms_swifts_partial_rotary_factor_is_its_rotary_percent():
    run = run_args.from_fields({"rotary_percent": 1.0, "partial_rotary_factor": 0.25})
    assert run["rotary_percent"] == 0.25


@pytest.mark.parametrize(
    ("recorded", "eos"),
    [
        ({"tokenizer_type": None, "eos_token_id": [2, 7]}, [2, 7]),
        ({"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": 5}, 5),
        ({"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": None, "vocab_size": 50}, 49),
        ({"tokenizer_type": "HuggingFaceTokenizer"}, None),
    ],
)
def test_a_derived_config_has_the_end_token_that_the_run_records(recorded, eos):
    run = open_save(folder_of("run-lm-llama-yarn") / "ckpt").settings | recorded
    assert derive_config(get_spec("llama"), run, Findings())["eos_token_id"] == eos


def test_adapters_that_were_saved_interleaved_are_refused(refused, tmp_path):
    case = "megatron-lora-dist-tp2"
    source = copy_case(case, tmp_path) / "ckpt"
    model = {"moe_mlp_glu_interleave_size": 2, "USE_ACT_FUSION_FOR_DENSE": True}
    (source / "run_config.yaml").write_text(json.dumps({"model": model}))
    refused(source, *case_args(case), words=["interleaves", "linear_fc1", "save_hf"])


def test_interpolation_on_top_of_llama_3s_scaling_is_refused(refused, tmp_path):
    source = copy_case("run-bridge-pretrain-llama3", tmp_path) / "ckpt"
    (path,) = source.rglob("run_config.yaml")
    setting = "seq_len_interpolation_factor: "
    path.write_text(path.read_text().replace(f"  {setting}null", f"  {setting}2.0"))
    refused(source, "--arch", "llama", words="seq_len_interpolation_factor")


def test_a_config_that_states_no_epsilon_gets_the_runs(cli, tmp_path, out):
    to_megatron(model_folder(tmp_path / "hf", rms_norm_eps=3e-5), tmp_path / "run")
    edit_json(tmp_path / "run/huggingface/config.json", drop=["rms_norm_eps"])
    cli("convert", tmp_path / "run", out)
    assert read_json(out / "config.json")["rms_norm_eps"] == 3e-5
