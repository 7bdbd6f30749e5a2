"""Judging LoRA conversions by weights, which also reach what no text prompt does."""

import torch
from safetensors.torch import load_file, save_file

from support import hf_models

_ONE_STEP_OF_BFLOAT16 = {"rtol": 2**-7, "atol": 1e-5}


def assert_both_forms(cli, source, base, merged, folder, *flags):
    """`merged` is the true model's state dict. The adapter alone goes through real PEFT."""
    unchanged = hf_models.load(base).state_dict()
    assert any(not torch.allclose(merged[name], t, atol=0.01) for name, t in unchanged.items())
    cli("convert", source, folder / "whole", "--base", base, *flags)
    assert_close(hf_models.load(folder / "whole"), merged)
    cli("convert", source, folder / "alone", "--base", base, "--lora", "adapter", *flags)
    assert_close(hf_models.load_adapter(base, folder / "alone").merge_and_unload(), merged)


def assert_close(model, wanted):
    torch.testing.assert_close(model.state_dict(), wanted, **_ONE_STEP_OF_BFLOAT16)


def rewrite(folder, change):
    """Replace an adapter's tensors with what `change` makes of them."""
    file = folder / "adapter_model.safetensors"
    store(change(load_file(file)), file)


def store(tensors, file):
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    if file.suffix == ".safetensors":
        save_file(tensors, file, {"format": "pt"})
    else:
        torch.save(tensors, file)


def save_trained_only(model, folder):
    """Save a PEFT model as DeepSpeed does with `exclude_frozen_parameters`, which keeps buffers."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    module = {name: t for name, t in model.state_dict().items() if name not in frozen}
    shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    (folder / "global_step1").mkdir(parents=True)
    (folder / "latest").write_text("global_step1")
    model.peft_config["default"].save_pretrained(folder)
    states = {"module": module, "param_shapes": [shapes], "frozen_param_shapes": None}
    torch.save(states | {"shared_params": {}}, folder / "global_step1/mp_rank_00_model_states.pt")
    return folder
