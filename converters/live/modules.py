"""What this rank's model chunks hold, and where the rank sits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.converters.dtypes import DTYPES, DType
from unshard.converters.sources.names import is_bookkeeping
from unshard.converters.sources.settings import TIED, plain

_GROUPS = {
    "tp": ("tp", "get_tensor_model_parallel_group"),
    "pp": ("pp", "get_pipeline_model_parallel_group"),
    "ep": ("ep", "get_expert_model_parallel_group"),
    "etp": ("expt_tp", "get_expert_tensor_parallel_group"),
}
_ON_THE_MODEL = "rotary_base", "rotary_percent", "position_embedding_type", TIED


def _layers_of(model: Any) -> Iterator[Any]:
    """A model, and what it wraps, down to the bare one."""
    while isinstance(model, torch.nn.Module):
        yield model
        model = model._modules.get("module") or model._modules.get("_orig_mod")


def _listed(models: Any) -> list[Any]:
    many = isinstance(models, list | tuple | torch.nn.ModuleList)
    chunks = list(models) if many else [models]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise UnshardError("the model must be a torch module, or a list of one per virtual stage.")
    return chunks


def unwrap(models: Any) -> list[Any]:
    """The bare chunks inside any DDP and `Float16Module`, by virtual stage."""
    chunks = [list(_layers_of(model))[-1] for model in _listed(models)]
    return sorted(chunks, key=lambda chunk: getattr(chunk, "vp_stage", None) or 0)


def finish_param_gather(models: Any) -> None:
    """With `overlap_param_gather`, new values reach other ranks only in the next forward."""
    for model in _listed(models):
        for layer in _layers_of(model):
            settings = getattr(layer, "ddp_config", None)
            if getattr(settings, "overlap_param_gather", False) and hasattr(
                layer, "start_param_sync"
            ):
                with torch.no_grad():
                    layer.start_param_sync(force_sync=True)


def run_fields(chunk: Any) -> dict[str, Any]:
    """The model's settings as plain data. verl's old modules have next to none."""
    config = getattr(chunk, "config", None)
    own = vars(config) if hasattr(config, "tensor_model_parallel_size") else {}
    attributes = {name: getattr(chunk, name, None) for name in _ON_THE_MODEL}
    fields = plain({**own, **{name: v for name, v in attributes.items() if v is not None}})
    if own.get("multi_latent_attention") and "rotary_base" in own:
        fields["rotary_base"] = own["rotary_base"]
    activation = getattr(own.get("activation_func"), "__name__", None)
    return fields | ({"activation_func": activation} if activation else {})


def position(chunk: Any) -> dict[str, tuple[int, int]]:
    """This rank's index in each of its process groups, and the group's size."""
    found = dict.fromkeys(_GROUPS, (0, 1))
    # megatron-core 0.12 keeps no groups on the model, and the next releases differ on the name.
    own = getattr(chunk, "pg_collection", None) or getattr(chunk, "model_comm_pgs", None)
    sparse = getattr(getattr(chunk, "config", None), "num_moe_experts", None)
    for axis in _GROUPS if sparse else ("tp", "pp"):
        field, getter = _GROUPS[axis]
        if (group := getattr(own, field, None)) is None:
            from megatron.core import parallel_state

            group = getattr(parallel_state, getter)()
        found[axis] = dist.get_rank(group), dist.get_world_size(group)
    return found


def named_tensors(chunk: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and saved buffers."""
    for prefix, module in chunk.named_modules(remove_duplicate=False):
        unsaved = module._non_persistent_buffers_set
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            name = f"{prefix}.{key}" if prefix else key
            # TransformerEngine's way to have no bias is an empty one.
            absent = tensor is None or ("bias" in key and not tensor.numel())
            if not absent and key not in unsaved and not is_bookkeeping(name):
                yield name, tensor


def check_usable(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose values are not plainly there."""
    kinds = " ".join(kind.__name__ for kind in type(tensor).__mro__).lower()
    if any(word in f"{kinds} {tensor.dtype}" for word in ("float8", "fp8", "fp4", "quantized")):
        raise UnshardError(
            f"{name} is an FP8 or other quantised parameter. Train with unquantised parameters "
            "(without fp8_param_gather), or save a checkpoint and convert that."
        )
    if "dtensor" in kinds:
        raise UnshardError(f"{name} is a DTensor. Save a checkpoint and convert that.")
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise UnshardError(
            f"{name} is offloaded: its storage is empty. Load the model back to its device first."
        )


def adapter_alpha(chunk: Any, name: str) -> float | None:
    if not name.endswith(".linear_in.weight"):
        return None
    return getattr(chunk.get_submodule(name.removesuffix(".linear_in.weight")), "alpha", None)


def dtype_of(tensor: torch.Tensor) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UnshardError(f"{tensor.dtype} is not a dtype that safetensors holds.")
    return DTYPES[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
