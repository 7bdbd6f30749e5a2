"""`--quantize`, beside what the real libraries write."""

import re

import ml_dtypes
import numpy as np
import pytest

from support.corpus import case_args, edit_json, expected, folder_of, load_tensors, read_json
from support.folders import model_folder, noise
from support.quantised import SETS, copy_of, raw
from unshard.converters.reading import reader
from unshard.converters.tensors.dtypes import E4M3
from unshard.converters.tensors.numpy_math import NumpyMath
from unshard.registry import convert, to_megatron

RAGGED, INT4 = "quantised-fp8-qwen3-ragged", "quantised-int4-deepseekv3"
MXFP4 = "quantised-mxfp4-gptoss"
DOWN = "model.layers.0.mlp.down_proj.weight"


def stated(folder):
    return read_json(folder / "config.json")["quantization_config"]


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
    convert(tmp_path / "megatron", out, quantize=name.split("-")[1])
    assert raw(out) == raw(folder_of(name) / "quantised")
    convert(out, tmp_path / "plain", quantize="none")
    assert raw(tmp_path / "plain") == raw(folder_of(name) / "plain")


@pytest.mark.parametrize("name", SETS)
def test_config_gives_back_the_form_of_the_base(cli, out, name):
    base, source = folder_of(name) / "quantised", folder_of(name) / "source"
    cli("convert", source, out, "--quantize", "config", "--hf-config", base)
    assert raw(out) == raw(base)
    lists = "modules_to_not_convert", "ignored_layers", "ignore"
    assert all(stated(out)[key] == value for key, value in stated(base).items() if key not in lists)
    cli("verify", out, "--source", source)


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


def test_a_tower_stays_plain_and_a_stack_of_experts_has_a_grid_for_each(cli, tmp_path, out):
    case = "vision-qwen3vlmoe-bridge-tp2-ep2"
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case), "--quantize", "fp8")
    tensors, stack = raw(out), "model.language_model.layers.0.mlp.experts.down_proj"
    assert not any("visual" in name and "scale_inv" in name for name in tensors)
    assert tensors[f"{stack}_scale_inv"][1] == [len(expected(case)[stack]), 1, 1]
    convert(out, tmp_path / "plain", quantize="none")
    got, wanted = (
        t[stack].astype("f4") for t in (load_tensors(tmp_path / "plain"), expected(case))
    )
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", [RAGGED, INT4, MXFP4])
def test_the_summary_gives_the_worst_relative_error(cli, out, name):
    summary = cli("convert", folder_of(name) / "source", out, "--quantize", name.split("-")[1]).out
    source, plain = (load_tensors(folder_of(name) / form) for form in ("source", "plain"))
    errors = {
        n: np.linalg.norm(plain[n].astype("f8") - t.astype("f8")) / np.linalg.norm(t.astype("f8"))
        for n, t in source.items()
    }
    said = re.search(r"worst relative error of quantising is ([\d.]+)%, in (\S+)\.", summary)
    assert float(said[1]) / 100 == pytest.approx(max(errors.values()), rel=0.01)
    assert errors[said[2]] == pytest.approx(max(errors.values()), rel=0.01)


def test_it_is_a_loss_that_verify_repeats_and_prune_respects(cli, tmp_path, out):
    source = tmp_path / "megatron"
    to_megatron(folder_of(RAGGED) / "source", source)
    assert "It is quantised to FP8" in cli("convert", source, out, "--quantize", "fp8").out
    assert "Differs: It is quantised to FP8" in cli("verify", out, "--source", source).out
    said = cli("prune", source, "--converted", out, "--yes", status=2)
    assert "--allow-lossy" in said.err and any(source.rglob("*.distcp"))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (RAGGED, DOWN),
        (INT4, "model.layers.1.mlp.experts.2.up_proj.weight"),
        (MXFP4, "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_nan_or_inf_is_an_error_that_names_the_tensor(refused, tmp_path, name, tensor, value):
    source = changed(tmp_path, name, lambda tensors: tensors[tensor].reshape(-1).put(-3, value))
    refused(source, "--quantize", name.split("-")[1], words=[tensor, "NaN or inf"])


@pytest.mark.parametrize("size", [0, 1e-38, 1e30])
@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_blocks_of_zeros_and_of_extreme_values_stay_finite(tmp_path, out, scheme, size):
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    values = (noise(96, 64) * np.float32(size)).astype(ml_dtypes.bfloat16)
    convert(changed(tmp_path, INT4, lambda t: t.update({name: values})), out, quantize=scheme)
    convert(out, tmp_path / "plain", quantize="none")
    got = load_tensors(tmp_path / "plain")[name].astype("f8")
    assert np.abs(got - values.astype("f8")).max() <= 0.5 * size


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("fsdp-v1-llama", ["int4"], ["takes 16 inputs", "multiple of 32", "model.layers.0."]),
        ("fsdp-v1-llama", ["mxfp4"], ["interleaved experts", "fp8 or int4"]),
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
