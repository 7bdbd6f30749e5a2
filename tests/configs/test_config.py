"""The config that is read, checked against the run, derived from it, and written."""

import json
import shutil

import numpy as np
import pytest
import yaml

from support.corpus import (
    CORPUS,
    assert_converted,
    assert_same,
    case_args,
    copy_case,
    edit_json,
    expected,
    load_tensors,
    read_json,
)

VERL = "megatron-dist-qwen2-tied-tp2-pp2"
WITH_ARGS = "megatron-dist-llama-padded-run"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def verl(tmp_path):
    return copy_case(VERL, tmp_path) / "ckpt"


@pytest.fixture
def config(verl):
    return verl / "huggingface" / "config.json"


def test_a_bom_and_null_fields_are_ordinary(cli, verl, config, out):
    edit_json(config, architectures=None, head_dim=None, rope_scaling=None, _name_or_path="/home/x")
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes())
    cli("convert", verl, out)
    assert_converted(out, VERL)
    written = read_json(out / "config.json")
    assert (written["architectures"], written["head_dim"]) == (["Qwen2ForCausalLM"], 4)
    assert "_name_or_path" not in written


@pytest.mark.parametrize(
    "given",
    [
        {"rope_parameters": LLAMA3 | {"rope_theta": 1234.0}},
        {"rope_theta": 1234.0, "rope_scaling": LLAMA3},
    ],
)
def test_rope_is_written_for_transformers_4_and_5(cli, verl, config, out, given):
    edit_json(config, drop=["rope_parameters"], **given)
    cli("convert", verl, out)
    written = read_json(out / "config.json")
    assert (written["rope_theta"], written["rope_scaling"]) == (1234.0, LLAMA3)
    assert written["rope_parameters"] == LLAMA3 | {"rope_theta": 1234.0}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_theta": 7.0}, ["rope_theta is 7.0", "500000"]),
        ({"hidden_size": "32"}, ["hidden_size", "whole number"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
        ({"num_key_value_heads": 3}, ["not a multiple"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers"]),
        ({"num_hidden_layers": 1}, ["decoder.layers.1.", "does not have"]),
        ({"num_hidden_layers": 9}, ["lacks", "decoder.layers."]),
        ({"intermediate_size": 20}, ["linear_fc1.weight is [80, 32]", "[40, 32]"]),
        ({"vocab_size": 5000}, ["word_embeddings.weight", "[5000, 32]"]),
        ({"tie_word_embeddings": False}, ["output_layer.weight", "tie_word_embeddings"]),
        ({"model_type": "llama", "architectures": None}, ["linear_qkv.bias"]),
        ({"model_type": "qwen9", "architectures": None}, ["qwen9", "Did you mean"]),
        ({"architectures": "Qwen2ForCausalLM"}, ["architectures", "list"]),
    ],
)
def test_a_config_that_does_not_fit_is_refused(refused, verl, config, changes, words):
    edit_json(config, **changes)
    refused(verl, words=words)


def test_an_arch_that_contradicts_the_config_is_refused(refused, verl):
    refused(verl, "--arch", "qwen3", words=["qwen3", "model_type is qwen2"])


def test_going_on_with_another_architecture_writes_its_class(cli, out):
    flags = *case_args(WITH_ARGS), "--arch", "mistral", "--allow-mismatch"
    cli("convert", CORPUS / WITH_ARGS / "ckpt", out, *flags)
    written = read_json(out / "config.json")
    assert (written["model_type"], written["architectures"]) == ("mistral", ["MistralForCausalLM"])


def test_the_class_name_that_fsdp2_makes_up_is_corrected(cli, tmp_path, out):
    source = copy_case("fsdp-qwen3-moe", tmp_path) / "ckpt"
    edit_json(source / "huggingface/config.json", architectures=["FSDPQwen3MoeForCausalLM"])
    cli("convert", source, out)
    assert_converted(out, "fsdp-qwen3-moe")
    assert read_json(out / "config.json")["architectures"] == ["Qwen3MoeForCausalLM"]


def test_with_no_config_and_no_arguments_it_asks_for_one(refused, cli, verl, tmp_path, out):
    moved = shutil.move(verl / "huggingface", tmp_path / "elsewhere")
    refused(verl, words="--hf-config")
    refused(verl, "--arch", "qwen2", words="--hf-config")
    cli("convert", verl, out, "--hf-config", moved)
    assert_converted(out, VERL)


def test_the_destinations_config_serves_only_while_it_has_no_weights(cli, verl, out):
    shutil.move(verl / "huggingface", out)
    cli("convert", verl, out)
    assert_converted(out, VERL)
    assert "--hf-config" in cli("convert", verl, out, "--overwrite", status=2).err


def test_promised_fp8_scales_that_are_not_there_leave_the_config(cli, verl, config, out):
    edit_json(config, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert "quantization_config is removed" in cli("convert", verl, out).out
    assert "quantization_config" not in read_json(out / "config.json")


def test_promised_mtp_layers_that_are_not_there_leave_the_config(cli, out):
    assert "MTP" in cli("convert", CORPUS / "megatron-dist-deepseekv3-ep2" / "ckpt", out).out
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 0


def test_latent_attention_needs_interleaved_rotary_channels(refused, tmp_path):
    source = copy_case("megatron-dist-deepseekv3-ep2", tmp_path) / "ckpt"
    edit_json(source / "huggingface" / "config.json", rope_interleave=False)
    refused(source, words="rope_interleave")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
            ["num_attention_heads is 4", "num_attention_heads is 8", "num_query_groups is 4"],
        ),
        ({"rope_parameters": {"rope_theta": 1e4}}, ["10000.0", "rotary_base is 500000"]),
        ({"rms_norm_eps": 1e-3}, ["0.001", "layernorm_epsilon is 1e-0"]),
        ({"tie_word_embeddings": True}, ["tie_word_embeddings is True", "False"]),
    ],
)
def test_a_config_with_the_right_shapes_is_checked_against_the_run(
    refused, cli, tmp_path, out, changes, words
):
    case = copy_case(WITH_ARGS, tmp_path)
    edit_json(case / "hf" / "config.json", **changes)
    flags = "--hf-config", case / "hf"
    refused(case / "ckpt", *flags, words=[*words, "--allow-mismatch"])
    assert "Going on although" in cli("convert", case / "ckpt", out, *flags, "--allow-mismatch").out
    # Even so, a head of its own is never dropped.
    assert (load_tensors(out)["lm_head.weight"] == expected(WITH_ARGS)["lm_head.weight"]).all()


def test_verls_transformer_config_is_checked_too(refused, verl):
    (verl / "transformer_config.json").write_text(json.dumps({"layernorm_epsilon": 0.5}))
    refused(verl, words=["rms_norm_eps", "0.5"])


def test_zero_centred_norms_are_written_as_scales(cli, verl, out):
    (verl / "transformer_config.json").write_text('{"layernorm_zero_centered_gamma": true}')
    assert "zero-centred" in cli("convert", verl, out).out
    wanted = {
        name: (tensor.astype(np.float32) + 1).astype(tensor.dtype) if "norm" in name else tensor
        for name, tensor in expected(VERL).items()
    }
    assert_same(load_tensors(out), wanted)


@pytest.mark.parametrize(
    "name", ["moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"]
)
def test_interleaved_glu_is_refused_by_name(refused, verl, name):
    (verl / "transformer_config.json").write_text(json.dumps({name: 32}))
    refused(verl, "--allow-mismatch", words=name)


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        (WITH_ARGS, "llama"),
        ("megatron-ranks-llama-uneven-pp3", "llama"),
        ("megatron-ranks-qwen3-tp4-two-kv-heads", "qwen3"),
        ("megatron-ranks-mixtral-tp2-ep2", "mixtral"),
        ("megatron-ranks-qwen3moe-grouped-pp2-ep2", "qwen3_moe"),
    ],
)
def test_arch_alone_derives_the_config_from_megatron_lms_arguments(cli, out, case, arch):
    summary = cli("convert", CORPUS / case / "ckpt", out, "--arch", arch).out
    assert_converted(out, case)
    written, wanted = (
        read_json(out / "config.json"),
        read_json(CORPUS / case / "expected/config.json"),
    )
    for name in written.keys() & wanted.keys() - {"bos_token_id", "eos_token_id"}:
        assert written[name] == wanted[name] or (name, wanted[name]) == ("head_dim", None)
    assert written["eos_token_id"] is None
    assert "eos_token_id" in summary


@pytest.fixture
def bridge(verl, config):
    """Rewrites the checkpoint as Megatron-Bridge's, with its run_config.yaml and no HF config."""
    hf = read_json(config)
    model = {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "ffn_hidden_size": hf["intermediate_size"],
        "gated_linear_unit": True,
        "hidden_size": hf["hidden_size"],
        "kv_channels": None,
        "layernorm_epsilon": 1e-6,
        "normalization": "RMSNorm",
        "num_attention_heads": hf["num_attention_heads"],
        "num_layers": hf["num_hidden_layers"],
        "num_query_groups": hf["num_key_value_heads"],
        "position_embedding_type": "rope",
        "rope_scaling": False,
        "rotary_base": 500000,
        "seq_length": 64,
        "share_embeddings_and_output_weights": True,
        "vocab_size": hf["vocab_size"],
    }
    save = shutil.move(verl / "dist_ckpt", verl / "iter_0000007")
    shutil.rmtree(verl / "huggingface")

    def write(drop=(), **changes):
        kept = {name: value for name, value in (model | changes).items() if name not in drop}
        (save / "run_config.yaml").write_text(yaml.safe_dump({"model": kept}))
        return verl

    return write


def test_arch_alone_derives_the_config_from_bridges_run_config(cli, bridge, out):
    cli("convert", bridge(rope_scaling=True, rope_scaling_factor=32.0), out, "--arch", "qwen2")
    assert_converted(out, VERL)
    written = read_json(out / "config.json")
    assert written["rope_parameters"] == LLAMA3 | {"factor": 32.0, "rope_theta": 500000.0}
    assert (written["rms_norm_eps"], written["tie_word_embeddings"]) == (1e-6, True)


def test_a_run_with_no_vocab_size_stays_padded_and_says_so(cli, bridge, out):
    summary = cli("convert", bridge(vocab_size=None), out, "--arch", "qwen2").out
    rows = len(load_tensors(out)["model.embed_tokens.weight"])
    assert read_json(out / "config.json")["vocab_size"] == rows
    assert f"stays padded to {rows}" in summary


@pytest.mark.parametrize("name", ["rotary_base", "layernorm_epsilon", "rope_scaling"])
def test_nothing_that_affects_the_logits_is_defaulted(refused, bridge, name):
    refused(bridge(drop=[name]), "--arch", "qwen2", words=[name, "--hf-config"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalization", "LayerNorm"),
        ("position_embedding_type", "learned_absolute"),
        ("rotary_percent", 0.5),
        ("window_size", [16, 0]),
        ("softmax_scale", 0.1),
        ("qk_layernorm", True),
        ("no_rope_freq", 4),
        ("num_moe_experts", 8),
        ("gated_linear_unit", False),
    ],
)
def test_a_setting_that_the_config_cannot_express_is_refused_by_name(refused, bridge, name, value):
    refused(bridge(**{name: value}), "--arch", "qwen2", "--allow-mismatch", words=name)


def test_newer_bridges_nested_settings_are_seen(refused, bridge):
    source = bridge(transformer={"attn_logit_softcapping": 30.0})
    refused(source, "--arch", "qwen2", words="attn_logit_softcapping")


def test_yarn_is_not_derived_without_its_original_length(refused, bridge):
    source = bridge(position_embedding_type="yarn", yarn_rotary_scaling_factor=4.0)
    refused(source, "--arch", "qwen2", words="original_max_position_embeddings")


def test_a_sigmoid_router_that_does_not_normalise_has_no_megatron_model(refused, tmp_path):
    source = copy_case("megatron-dist-deepseekv3-ep2", tmp_path) / "ckpt"
    edit_json(source / "huggingface" / "config.json", norm_topk_prob=False)
    refused(source, words="norm_topk_prob")


@pytest.mark.slow
def test_arguments_with_hfs_own_rope_scaling_keep_it(cli, tmp_path, out):
    import torch

    source = copy_case("megatron-ranks-qwen3-tp4-two-kv-heads", tmp_path) / "ckpt"
    for path in source.rglob("*.pt"):
        saved = torch.load(path, map_location="cpu", weights_only=False)
        saved["args"].rope_scaling, saved["args"].tokenizer_type = LLAMA3, "NullTokenizer"
        torch.save(saved, path)
    assert "NullTokenizer" in cli("convert", source, out, "--arch", "qwen3").out
    assert read_json(out / "config.json")["rope_scaling"] == LLAMA3
