"""A LoRA run of Megatron-Bridge, up to its first save. For use inside a job of `peers.stacks`."""

import zlib

import torch
import torch.distributed as dist
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.utils import unwrap_model
from peers.bridges import Bridge
from safetensors.torch import save_file

_RANK, _ALPHA = 4, 6


def _train(model):
    """Ranks that hold the same factor give it the same values."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            cut = getattr(weight, "tensor_model_parallel", False) and ".experts." not in name
            seed = zlib.crc32(f"{name} {cut and mpu.get_tensor_model_parallel_rank()}".encode())
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            weight.data.copy_(0.1 * noise)


def _whole(factor, axis, size):
    """The factor with every TP rank's share, if that axis is cut."""
    if factor.shape[axis] == size:
        return factor
    shares = [torch.empty_like(factor) for _ in range(mpu.get_tensor_model_parallel_world_size())]
    dist.all_gather(shares, factor, group=mpu.get_tensor_model_parallel_group())
    return torch.cat(shares, axis)


def _fold(model):
    """Adds to each rank's own weight what its adapter adds to that weight's output.

    Bridge's merging export is no judge: it puts B's rows in the wrong order in towers and Mamba
    layers, and fails on Qwen3-Next.
    """
    for name, module in list(model.named_modules()):
        layer, adapter = getattr(module, "to_wrap", module), getattr(module, "adapter", module)
        if hasattr(adapter, "linear_in") and not name.endswith(".adapter"):
            weights = [
                w for n, w in layer.named_parameters(recurse=False) if n.startswith("weight")
            ]
            a = _whole(adapter.linear_in.weight.data.float(), 0, _RANK)
            b = _whole(adapter.linear_out.weight.data.float(), 0, len(weights[0]))
            for weight in weights:
                weight.data.copy_(weight.float() + _ALPHA / _RANK * (b @ a))
            adapter.linear_out.weight.data.zero_()
            model.set_submodule(name, layer)


def run(base, folder, targets):
    """Writes the adapters to `ckpt`, and the `merged` weights as Bridge exports them."""
    built, lora = Bridge(base).fill(), LoRA(target_modules=targets, dim=_RANK, alpha=_ALPHA)
    built.models = lora(built.models)
    (model,) = unwrap_model(built.models)
    lora.set_params_to_save([model])
    _train(model)
    metadata = {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": model.sharded_state_dict(metadata=metadata)}
    for name in "ckpt", "merged":
        (folder / name).mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(
        apply_peft_adapter_filter_to_state_dict(state, lora), str(folder / "ckpt")
    )
    _fold(model)
    merged = {name: tensor.contiguous() for name, tensor in built.export().items()}
    if dist.get_rank() == 0:
        save_file(merged, folder / "merged/model.safetensors")
