"""`--dtype`, against torch's own rounding."""

import itertools
import json

import numpy as np
import pytest

from support.corpus import CORPUS, expected, folder_of, load_tensors, read_json

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def checkpoint(folder, **tensors):
    import torch

    folder.mkdir()
    torch.save(tensors, folder / "model_world_size_1_rank_0.pt")
    (folder / "config.json").write_text(json.dumps({"model_type": "plain"}))
    return folder


def hard_values(dtype):
    """Every 16-bit pattern; for wider types, also ties and their neighbours at each."""
    import torch

    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return patterns.to(torch.int16).view(dtype)
    tails = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (patterns[:, None] * 2**16 + tails).to(torch.int32).view(torch.float32).to(dtype)
    return values * (1 + 1e-12) if dtype == torch.float64 else values


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS[1:])))
def test_a_cast_rounds_as_torch_does(cli, tmp_path, out, source, target):
    import torch
    from safetensors.torch import load_file

    values = hard_values(getattr(torch, source))
    overflows = values.isfinite() & values.to(getattr(torch, target)).isinf()
    values = values.masked_fill(overflows, 0)
    folder = checkpoint(tmp_path / "in", weight=values, count=torch.arange(5) + 2**40)
    cli("convert", folder, out, "--dtype", target)
    got, wanted = load_file(out / "model.safetensors"), values.to(getattr(torch, target))
    torch.testing.assert_close(got["weight"], wanted, rtol=0, atol=0, equal_nan=True)
    assert (got["weight"].signbit() == wanted.signbit())[~wanted.isnan()].all()
    assert torch.equal(got["count"], torch.arange(5) + 2**40)


@pytest.mark.slow
@pytest.mark.parametrize("beside", [0.0, float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("source", "target", "value"),
    [
        ("float32", "float16", 65520.0),
        ("bfloat16", "float16", -65536.0),
        ("float32", "bfloat16", -3.4e38),
        ("float64", "float32", 1e39),
        ("float64", "bfloat16", 1e300),
    ],
)
def test_a_finite_value_that_overflows_is_refused(refused, tmp_path, source, target, value, beside):
    import torch

    values = torch.zeros(300_000, dtype=getattr(torch, source))
    values[-2:] = torch.tensor([beside, value], dtype=torch.float64)
    folder = checkpoint(tmp_path / "in", big=values)
    refused(folder, "--dtype", target, words=["big", "overflows", target])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_config_states_the_new_dtype_for_both_transformers(cli, out, dtype):
    case = "megatron-dist-qwen2-tied-tp2-pp2"
    cli("convert", CORPUS / case / "ckpt", out, "--dtype", dtype)
    config, tensors = read_json(out / "config.json"), load_tensors(out)
    assert config["dtype"] == config["torch_dtype"] == dtype
    for name, tensor in expected(case).items():
        np.testing.assert_array_equal(tensors[name], tensor.astype(dtype), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"), [("text-glm5-tp2-ep2", "bfloat16"), ("text-gptoss-tp2-ep2", "float16")]
)
def test_what_transformers_keeps_in_fp32_is_not_rounded(cli, tmp_path, out, case, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    original = AutoModelForCausalLM.from_pretrained(folder_of(case) / "expected", dtype="float32")
    for weight in original.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    original.save_pretrained(tmp_path / "in")
    cli("convert", tmp_path / "in", out, "--dtype", dtype)
    wanted, got = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict()
        for folder in (tmp_path / "in", out)
    )
    assert any(tensor.dtype == torch.float32 for tensor in wanted.values())
    assert [name for name in wanted if not torch.equal(wanted[name], got[name])] == []


@pytest.mark.slow
def test_the_list_of_fp32_modules_is_that_of_the_installed_transformers():
    import derive_float32

    assert derive_float32.DATA.read_text() == derive_float32.as_text(derive_float32.derive())
