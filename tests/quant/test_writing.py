"""`--quantize`, beside what the real libraries write."""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest

from support.corpus import case_args, edit_json, expected, folder_of, load_tensors, read_json
from support.families import TINY
from support.folders import model_folder, noise
from support.quantised import SETS, copy_of, random_model, raw
from unshard.converters.reading import reader
from unshard.converters.tensors.dtypes import E4M3
from unshard.converters.tensors.numpy_math import NumpyMath
from unshard.registry import convert, to_megatron

RAGGED, INT4 = "quantised-fp8-qwen3-ragged", "quantised-int4-deepseekv3"
MXFP4, ALIGNED = "quantised-mxfp4-gptoss", "quantised-fp8-qwen3-ue8m0"
WRITTEN = [name for name in SETS if "modelopt" not in name]
DOWN = "model.layers.0.mlp.down_proj.weight"


def stated(folder):
    return read_json(folder / "config.json")["quantization_config"]


def distance(folder, other):
    got, wanted = load_tensors(folder), load_tensors(other)
    return np.sqrt(
        sum(((got[n].astype("f8") - t.astype("f8")) ** 2).sum() for n, t in wanted.items())
    )


def changed(tmp_path, name, change):
    from safetensors.numpy import save_file

    source = copy_of(name, tmp_path, "source")
    tensors = load_tensors(source)
    change(tensors)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return source


@pytest.mark.parametrize("block", [reader.BLOCK, 4096])
@pytest.mark.parametrize("name", [RAGGED, INT4, MXFP4])
def test_a_megatron_checkpoint_gives_the_references_bytes(monkeypatch, tmp_path, out, name, block):
    monkeypatch.setattr(reader, "BLOCK", block)
    to_megatron(folder_of(name) / "source", tmp_path / "megatron")
    config = None
    if name == RAGGED:  # Only a config asks for short blocks. With no weights, it lends no scales.
        config = shutil.copy(folder_of(name) / "quantised" / "config.json", tmp_path)
    scheme = "config" if config else name.split("-")[1]
    convert(tmp_path / "megatron", out, quantize=scheme, hf_config=config)
    assert raw(out) == raw(folder_of(name) / "quantised")
    convert(out, tmp_path / "plain", quantize="none")
    assert raw(tmp_path / "plain") == raw(folder_of(name) / "plain")


@pytest.mark.parametrize("name", WRITTEN)
def test_config_gives_back_an_untrained_release_bit_for_bit(cli, tmp_path, out, name):
    base, start = folder_of(name) / "quantised", tmp_path / "start"
    to_megatron(base, start)
    cli("convert", start, out, "--quantize", "config", "--hf-config", base)
    assert raw(out) == raw(base)
    for key, value in stated(base).items():
        assert stated(out)[key] == value or stated(out)[key][: len(value)] == value
    cli("verify", out, "--source", start)


@pytest.mark.parametrize("library", ["llmcompressor", "modelopt"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "fp8-rows"])
def test_the_error_is_within_a_twentieth_of_the_real_librarys(tmp_path, out, library, scheme):
    name = f"quantised-{library}-{scheme}"
    folder = folder_of(name if name in SETS else f"quantised-{library}-fp8")
    convert(folder / "source", out, quantize=scheme)
    convert(out, tmp_path / "plain", quantize="none")
    ours, theirs = (
        distance(each, folder / "source") for each in (tmp_path / "plain", folder / "plain")
    )
    assert 0.8 * theirs < ours < 1.05 * theirs
    if library == "llmcompressor":
        wanted = raw(folder / "quantised")
        assert {n: t[:2] for n, t in raw(out).items()} == {n: t[:2] for n, t in wanted.items()}


def test_matrices_that_servers_join_share_nvfp4s_global_scale(out):
    folder = folder_of("quantised-llmcompressor-nvfp4")
    convert(folder / "source", out, quantize="nvfp4")
    ours, theirs = (
        {n.split(".")[-2]: np.frombuffer(t[2], "f4")[0] for n, t in raw(f).items() if "global" in n}
        for f in (out, folder / "quantised")
    )
    assert ours["q_proj"] == ours["k_proj"] == ours["v_proj"] != ours["o_proj"]
    assert ours["gate_proj"] == ours["up_proj"] != ours["down_proj"]
    assert ours == pytest.approx(theirs, rel=2**-7)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("modelopt-nvfp4", {}, "does not write"),
        ("fp8-qwen3-ue8m0", {"activation_scheme": "static"}, "calibration"),
        ("llmcompressor-fp8-rows", {"kv_cache_scheme": {"num_bits": 8}}, "--quantize fp8-rows"),
    ],
)
def test_scales_from_calibration_are_never_invented(refused, tmp_path, name, changes, words):
    base = copy_of(f"quantised-{name}", tmp_path)
    edit_json(base / "config.json", quantization_config=stated(base) | changes)
    source = folder_of(f"quantised-{name}") / "source"
    refused(source, "--quantize", "config", "--hf-config", base, words=words)


def test_config_gives_plain_tensors_their_published_dtypes(tmp_path, out):
    base = folder_of(ALIGNED) / "quantised"
    convert(base, tmp_path / "masters", quantize="none", dtype="float32")
    convert(tmp_path / "masters", out, quantize="config", hf_config=base)
    assert raw(out) == raw(base)
    assert read_json(out / "config.json")["dtype"] == "bfloat16"


@pytest.mark.parametrize("field", ["modules_to_not_convert", "ignored_layers"])
@pytest.mark.parametrize("pattern", ["self_attn", "model.layers.*.self_attn", "re:.*attn"])
def test_config_leaves_alone_what_it_lists(tmp_path, out, field, pattern):
    source = copy_of(RAGGED, tmp_path, "source")
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], field: [pattern, "mlp.gate"]}
    edit_json(source / "config.json", quantization_config=fp8)
    convert(source, out, quantize="config")
    codes = {name.split(".")[-2] for name, (dtype, *_) in raw(out).items() if dtype == "F8_E4M3"}
    assert codes == {"gate_proj", "up_proj", "down_proj"}
    assert "model.layers.0.self_attn.k_proj" in stated(out)["ignored_layers"]


@pytest.mark.parametrize(
    ("case", "plain"),
    [
        ("text-glm47flash-tp2-ep2-mtp", "embed_tokens lm_head head gate eh_proj"),
        (
            "text-qwen3next-slime-tp2",
            "embed_tokens lm_head gate shared_expert_gate conv1d in_proj_ba",
        ),
        ("text-qwen35-tp2", "embed_tokens lm_head conv1d in_proj_a in_proj_b"),
        ("text-nemotronh-tp2", "embeddings lm_head conv1d"),
    ],
)
def test_the_rules_decide_what_stays_plain_and_the_config_lists_it(cli, out, case, plain):
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case), "--quantize", "fp8")
    left = {
        name.removesuffix(".weight")
        for name, (dtype, shape, _) in raw(out).items()
        if dtype != "F8_E4M3" and len(shape) > 1 and not name.endswith("_scale_inv")
    }
    assert {module.rpartition(".")[2] for module in left} | {"lm_head"} == set(plain.split())
    assert left | {"lm_head"} <= set(stated(out)["modules_to_not_convert"])
    assert stated(out)["ignored_layers"] == stated(out)["modules_to_not_convert"]


def codes_in(folder):
    return {name for name, (dtype, *_) in raw(folder).items() if dtype in ("F8_E4M3", "I32")}


def test_short_blocks_leave_a_matrix_plain_with_those_that_servers_join_to_it(tmp_path, out):
    attention = "model.layers.0.self_attn"
    config = read_json(folder_of(ALIGNED) / "source" / "config.json") | {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 64,
    }
    report = convert(random_model(config, tmp_path / "in"), out, quantize="fp8")
    leaves = {name.split(".")[-2] for name in codes_in(out)}
    assert leaves == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert {f"{attention}.{m}_proj" for m in ("q", "k", "qkv")} <= set(
        stated(out)["ignored_layers"]
    )
    assert "must stay plain" in " ".join(report.notes)


def test_a_model_of_only_short_blocks_is_refused(refused):
    refused(folder_of(RAGGED) / "source", "--quantize", "fp8", words=["128", "fp8-rows"])


def test_stacks_that_transformers_cannot_load_are_quantised_only_if_allowed(cli, tmp_path, out):
    case, experts = "vision-qwen3vlmoe-bridge-tp2-ep2", "model.language_model.layers.0.mlp.experts"
    convert_case = "convert", folder_of(case) / "ckpt", out, *case_args(case), "--quantize", "fp8"
    assert "--allow-mismatch" in cli(*convert_case).out
    assert not any("visual" in name or "experts" in name for name in codes_in(out))
    assert {experts, "visual"} <= set(stated(out)["ignored_layers"])
    cli("verify", out, "--source", folder_of(case) / "ckpt")
    cli(*convert_case, "--allow-mismatch", "--overwrite")
    cli("verify", out, "--source", folder_of(case) / "ckpt")
    assert f"{experts}.1.up_proj.weight" in codes_in(out)
    convert(out, tmp_path / "plain", quantize="none")
    for stack in f"{experts}.down_proj", f"{experts}.gate_up_proj":
        got, wanted = load_tensors(tmp_path / "plain")[stack], expected(case)[stack].astype("f4")
        assert np.linalg.norm(got.astype("f4") - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("family", "shared"), [("glm4_moe", True), ("deepseek_v3", False)])
def test_int4_takes_a_shared_expert_that_sglang_would_fuse(tmp_path, out, family, shared):
    config = TINY[family] | {"moe_intermediate_size": 32, "n_shared_experts": 1}
    convert(random_model(config, tmp_path / "in"), out, quantize="int4")
    assert all("experts" in name for name in codes_in(out))
    assert any("shared_experts" in name for name in codes_in(out)) == shared


@pytest.mark.parametrize("name", [INT4, MXFP4, "quantised-fp8-qwen3-ue8m0"])
def test_the_summary_gives_the_worst_relative_error(cli, tmp_path, out, name):
    summary = cli("convert", folder_of(name) / "source", out, "--quantize", name.split("-")[1]).out
    convert(out, tmp_path / "plain", quantize="none")
    source, plain = load_tensors(folder_of(name) / "source"), load_tensors(tmp_path / "plain")
    errors = {
        n: np.linalg.norm(plain[n].astype("f8") - t.astype("f8")) / np.linalg.norm(t.astype("f8"))
        for n, t in source.items()
    }
    said = re.search(r"worst relative error of quantising is ([\d.]+)%, in (\S+)\.", summary)
    assert float(said[1]) / 100 == pytest.approx(max(errors.values()), rel=0.01)
    assert errors[said[2]] == pytest.approx(max(errors.values()), rel=0.01)


def test_it_is_a_loss_that_verify_repeats_and_prune_respects(cli, tmp_path, out):
    source = tmp_path / "megatron"
    to_megatron(folder_of(ALIGNED) / "source", source)
    assert "It is quantised to FP8" in cli("convert", source, out, "--quantize", "fp8").out
    assert "As converted: It is quantised to FP8" in cli("verify", out, "--source", source).out
    said = cli("prune", source, "--converted", out, "--yes", status=2)
    assert "--allow-lossy" in said.err and any(source.rglob("*.distcp"))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (ALIGNED, DOWN),
        (INT4, "model.layers.1.mlp.experts.2.up_proj.weight"),
        (MXFP4, "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_nan_or_inf_is_an_error_that_names_the_tensor(refused, tmp_path, name, tensor, value):
    source = changed(tmp_path, name, lambda tensors: tensors[tensor].reshape(-1).put(-3, value))
    refused(source, "--quantize", name.split("-")[1], words=[tensor, "NaN or inf"])


@pytest.mark.parametrize("size", [0, 1e-38, 1e30, "largest"])
@pytest.mark.parametrize("scheme", ["fp8", "fp8-rows", "mxfp8", "int4"])
def test_blocks_of_zeros_and_of_extreme_values_stay_finite(tmp_path, out, scheme, size):
    name, model = DOWN, "quantised-llmcompressor-mxfp8"
    if size == "largest":
        size = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
        values = (np.sign(noise(32, 64)) * np.float32(size)).astype(ml_dtypes.bfloat16)
    else:
        values = (noise(32, 64) * np.float32(size)).astype(ml_dtypes.bfloat16)
    convert(changed(tmp_path, model, lambda t: t.update({name: values})), out, quantize=scheme)
    convert(out, tmp_path / "plain", quantize="none")
    got = load_tensors(tmp_path / "plain")[name].astype("f8")
    assert np.abs(got - values.astype("f8")).max() <= 0.5 * size


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("fsdp-v1-llama", ["int4"], ["takes 16 inputs", "multiple of 32", "model.layers.0."]),
        ("fsdp-v1-llama", ["mxfp4"], ["interleaved experts", "nvfp4 or int4"]),
        ("fsdp-v1-llama", ["config"], ["has none", "--hf-config"]),
        ("text-gptoss-tp2-ep2", ["fp8"], ["stack of experts", "--quantize mxfp4"]),
        ("fsdp-lora", ["fp8", "--lora", "adapter"], ["an adapter is not quantised"]),
    ],
)
def test_what_a_scheme_cannot_take_is_refused(refused, case, flags, words):
    refused(folder_of(case) / "ckpt", *case_args(case), "--quantize", *flags, words=words)


def test_a_class_with_no_spec_is_refused(refused, tmp_path):
    source = model_folder(tmp_path / "in", model_type="own", architectures=["OwnForCausalLM"])
    refused(source, "--quantize", "fp8", words="not a registered architecture")


def test_rounding_to_e4m3_is_ml_dtypes():
    tails = np.array([0, 1, 0x7FFF, 0x8000, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | tails).view(np.float32)
    values = values[np.abs(values) < 464]
    wanted = values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    np.testing.assert_array_equal(NumpyMath().rounded(values, E4M3, "values"), wanted)
