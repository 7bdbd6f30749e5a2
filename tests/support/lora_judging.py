"""Judging LoRA conversions by weights, which also reach what no text prompt does."""

import torch

from support import hf_models

_ONE_STEP_OF_BFLOAT16 = {"rtol": 2**-7, "atol": 1e-5}


def assert_both_forms(cli, source, base, merged, folder, *flags):
    """`merged` is the true model's state dict. The adapter alone goes through real PEFT."""
    unchanged = hf_models.load(base).state_dict()
    assert any(not torch.allclose(merged[name], t, atol=0.01) for name, t in unchanged.items())
    cli("convert", source, folder / "whole", "--base", base, *flags)
    _assert_close(hf_models.load(folder / "whole"), merged)
    cli("convert", source, folder / "alone", "--base", base, "--lora", "adapter", *flags)
    _assert_close(hf_models.load_adapter(base, folder / "alone").merge_and_unload(), merged)


def _assert_close(model, wanted):
    torch.testing.assert_close(model.state_dict(), wanted, **_ONE_STEP_OF_BFLOAT16)
