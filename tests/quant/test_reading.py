"""Quantised models, as the real libraries wrote and decoded them."""

import numpy as np
import pytest

from support.corpus import edit_json, folder_of, load_tensors, read_json
from support.folders import noise
from support.quantised import SETS, copy_of, raw, rewrite
from unshard.registry import UnshardError, convert, to_megatron, verify

RAGGED, INT4 = "quantised-fp8-qwen3-ragged", "quantised-int4-deepseekv3"
NVFP4 = "quantised-modelopt-nvfp4"
EXACT = [name for name in SETS if name != NVFP4]
"""ModelOpt decodes the code for minus zero to plus zero, so only that set's values are the same."""
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize("name", EXACT)
def test_decoding_is_exact_and_is_said(cli, out, name):
    source = folder_of(name) / "quantised"
    assert "are dequantised from" in cli("convert", source, out, "--quantize", "none").out
    assert raw(out) == raw(folder_of(name) / "plain")
    assert "quantization_config" not in read_json(out / "config.json")
    assert not (out / "hf_quant_config.json").exists()
    cli("verify", out, "--source", source)


@pytest.mark.parametrize("name", EXACT)
def test_the_way_back_decodes(tmp_path, out, name):
    report = to_megatron(folder_of(name) / "quantised", tmp_path / "megatron")
    assert "are dequantised from" in " ".join(report.notes)
    convert(tmp_path / "megatron", out)
    assert raw(out) == raw(folder_of(name) / "plain")


@pytest.mark.parametrize("name", EXACT)
def test_verify_decodes_either_side(name):
    quantised, plain, source = (folder_of(name) / n for n in ("quantised", "plain", "source"))
    assert verify(quantised, against=plain).ok and verify(plain, against=quantised).ok
    changes = [f.relative_change for f in verify(quantised, against=source).tensors.findings]
    assert changes and all(0.01 < change < 0.15 for change in changes)


@pytest.mark.parametrize("name", SETS)
def test_without_the_flag_it_stays_as_it_is(cli, out, name):
    source = folder_of(name) / "quantised"
    assert "stays quantised" in cli("convert", source, out, "--max-shard-size", "50KB").out
    assert raw(out) == raw(source)
    stated = (read_json(f / "config.json")["quantization_config"] for f in (out, source))
    assert next(stated) == next(stated)
    assert (out / "hf_quant_config.json").exists() == ("modelopt" in name)


@pytest.mark.parametrize("name", [NVFP4, "quantised-modelopt-fp8"])
def test_modelopts_own_file_is_enough(tmp_path, out, name):
    source = copy_of(name, tmp_path)
    edit_json(source / "config.json", drop=["quantization_config"])
    convert(source, out, quantize="none")
    got, wanted = load_tensors(out), load_tensors(folder_of(name) / "plain")
    assert got.keys() == wanted.keys() and all((got[n] == wanted[n]).all() for n in wanted)
    convert(source, tmp_path / "copy")
    assert raw(tmp_path / "copy") == raw(source)


@pytest.mark.parametrize(
    ("name", "suffix", "stated"),
    [
        ("quantised-modelopt-fp8", "weight_scale_inv", {"activation_scheme": "static"}),
        ("quantised-modelopt-fp8", "weight_scale", {"fmt": "float8_e4m3fn"}),
        ("quantised-llmcompressor-fp8-rows", "weight_scale", {"quant_method": "fbgemm_fp8"}),
        ("quantised-modelopt-mxfp8", "weight_scale_inv", {"quant_method": "mxfp8"}),
    ],
)
def test_fp8_with_a_scale_for_a_matrix_a_row_or_a_group(tmp_path, out, name, suffix, stated):
    def rename(tensors):
        for old in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[old.replace("weight_scale", suffix)] = tensors.pop(old)

    source = rewrite(copy_of(name, tmp_path), rename)
    (source / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8"} | stated)
    convert(source, out, quantize="none")
    assert raw(out) == raw(folder_of(name) / "plain")


def test_a_quantised_base_takes_an_adapter(tmp_path, out):
    from safetensors.numpy import save_file

    a, b, stem = noise(2, 264), noise(160, 2), f"base_model.model.{DOWN.removesuffix('.weight')}"
    factors = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    (tmp_path / "adapter").mkdir()
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    convert(tmp_path / "adapter", out, base=folder_of(RAGGED) / "quantised", lora_alpha=2)
    plain, got = load_tensors(folder_of(RAGGED) / "plain"), load_tensors(out)
    wanted = plain.pop(DOWN).astype("f4") + b @ a
    np.testing.assert_allclose(got.pop(DOWN).astype("f4"), wanted, rtol=2**-8, atol=1e-6)
    assert {n: t.tobytes() for n, t in got.items()} == {n: t.tobytes() for n, t in plain.items()}
    assert "quantization_config" not in read_json(out / "config.json")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8"])
@pytest.mark.parametrize("suffix", ["weight_scale_inv", "scale"])
def test_scales_in_other_dtypes_and_under_deepseeks_name(tmp_path, out, dtype, suffix):
    import torch
    from safetensors.torch import load_file, save_file

    source, wanted = copy_of(RAGGED, tmp_path), {}
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weight = tensors.pop(name), name.removesuffix("_scale_inv")
        if dtype == "uint8":
            stored = (scales.log2().ceil() + 127).to(torch.uint8)
            scales = 2 ** (stored.float() - 127)
        else:
            scales = stored = scales.to(getattr(torch, dtype))
        tensors[weight.removesuffix("weight") + suffix] = stored
        rows, columns = tensors[weight].shape
        each = scales.float().kron(torch.ones(128, 128))[:rows, :columns]
        wanted[weight] = (tensors[weight].float() * each).bfloat16()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    convert(source, out, quantize="none")
    got = load_file(out / "model.safetensors")
    assert len(wanted) == 7 and all(torch.equal(got[name], wanted[name]) for name in wanted)


def weights(**changes):
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": usual | changes}}}


@pytest.mark.parametrize(
    ("name", "stated", "words"),
    [
        (INT4, {"quant_method": "gptq", "bits": 4}, "gptq"),
        (INT4, {"quant_method": "awq"}, "awq"),
        (INT4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "not in the config's ModelOpt"),
        (INT4, {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (INT4, weights() | {"format": "marlin-24"}, "marlin-24"),
        (INT4, {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (INT4, weights(actorder="group"), "reordered columns"),
        (INT4, weights(symmetric=False), "symmetric False"),
        (INT4, weights(num_bits=8), "num_bits 8"),
        (INT4, weights(group_size=16), "its scales are bfloat16"),
        (RAGGED, {"weight_block_size": None}, "its scales are float32"),
        (RAGGED, {"weight_block_size": [64, 64]}, "its scales are float32"),
        (RAGGED, {"weight_block_size": [0, "a"]}, "weight_block_size"),
        (RAGGED, {"quant_method": "mxfp4"}, "not in the config's MXFP4"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, out, name, stated, words):
    source = copy_of(name, tmp_path)
    usual = read_json(source / "config.json")["quantization_config"]
    edit_json(source / "config.json", quantization_config=usual | stated)
    for read in (
        lambda: convert(source, out, quantize="none"),
        lambda: to_megatron(source, out),
        lambda: verify(source, against=folder_of(name) / "plain"),
    ):
        with pytest.raises(UnshardError, match=words):
            read()
    assert not out.exists()


def test_codes_without_their_scales_are_refused(refused, tmp_path):
    source = rewrite(copy_of(RAGGED, tmp_path), lambda tensors: tensors.pop(f"{DOWN}_scale_inv"))
    refused(source, "--quantize", "none", words=f"{DOWN}_scale_inv is missing")


def test_codes_under_a_config_that_does_not_describe_them_are_refused(refused, tmp_path):
    source = copy_of(RAGGED, tmp_path)
    refused(source, "--hf-config", folder_of(RAGGED) / "plain", words="is not theirs")
    edit_json(source / "config.json", drop=["quantization_config"])
    refused(source, "--quantize", "none", words="no quantization_config")
