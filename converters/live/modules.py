"""What this rank's model chunks hold, and where the rank sits."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import is_bookkeeping
from unshard.arch.megatron.settings import INTERLEAVES_DENSE, TIED
from unshard.arch.names.adapters import factor_of
from unshard.converters.configs.run_args import plain
from unshard.converters.tensors.dtypes import DTYPES, DType

_GROUPS = {
    "tp": ("tp", "get_tensor_model_parallel_group"),
    "pp": ("pp", "get_pipeline_model_parallel_group"),
    "ep": ("ep", "get_expert_model_parallel_group"),
    "etp": ("expt_tp", "get_expert_tensor_parallel_group"),
}
_WEIGHT_SHARDS = "gtp_weight_remat_size", "expert_gtp_weight_remat_size"
_QUANTISED = "float8", "fp8", "fp4", "quantized"
_ON_THE_MODEL = (
    "rotary_base",
    "rotary_percent",
    "position_embedding_type",
    "hybrid_layer_pattern",
    TIED,
)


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


def _overlapping(models: Any) -> list[Any]:
    """With `overlap_param_gather`, new values reach other ranks only in the next forward."""
    layers = (layer for model in _listed(models) for layer in _layers_of(model))
    ddps = (layer for layer in layers if hasattr(layer, "start_param_sync"))
    return [
        d for d in ddps if getattr(getattr(d, "ddp_config", None), "overlap_param_gather", False)
    ]


def _gathers_in_gradients(models: Any) -> bool:
    """Under MXFP8 the gather's buffer may be the gradients', which the optimizer must refill."""
    flag = "reuse_grad_buf_for_mxfp8_param_ag"
    return any(getattr(ddp.ddp_config, flag, False) for ddp in _overlapping(models))


def check_param_gather(models: Any, optimizer: Any = None) -> None:
    if _gathers_in_gradients(models) and not hasattr(
        optimizer, "prepare_model_params_for_param_sync"
    ):
        raise UnshardError(
            "with reuse_grad_buf_for_mxfp8_param_ag and overlap_param_gather, only the optimizer "
            "can bring the weights up to date. Turn overlap_param_gather off, or save with "
            "CheckpointManager and an optimizer that has prepare_model_params_for_param_sync."
        )


@torch.no_grad()
def finish_param_gather(models: Any, optimizer: Any = None) -> None:
    """Collective, and only after `check_param_gather` has passed on every rank."""
    if _gathers_in_gradients(models):
        optimizer.prepare_model_params_for_param_sync()
    for ddp in _overlapping(models):
        ddp.start_param_sync(force_sync=True)


def run_fields(chunk: Any) -> dict[str, Any]:
    """The model's settings as plain data. verl's old modules have next to none."""
    config = getattr(chunk, "config", None)
    own = vars(config) if hasattr(config, "tensor_model_parallel_size") else {}
    language = next((m for m in chunk.modules() if hasattr(m, "position_embedding_type")), chunk)
    attributes = {name: getattr(language, name, None) for name in _ON_THE_MODEL}
    fields = plain({**own, **{name: v for name, v in attributes.items() if v is not None}})
    if "rotary_base" in own and (
        own.get("multi_latent_attention") or type(own["rotary_base"]) is tuple
    ):
        fields["rotary_base"] = own["rotary_base"]
    if os.environ.get(INTERLEAVES_DENSE) == "1":
        fields[INTERLEAVES_DENSE] = True
    activation = getattr(own.get("activation_func"), "__name__", None)
    return fields | ({"activation_func": activation} if activation else {})


def packages(chunks: list[Any]) -> list[str]:
    """The Python modules that the model's classes come from, which show who built it."""
    objects = (o for chunk in chunks for o in (getattr(chunk, "config", None), *chunk.modules()))
    return sorted({kind.__module__ for kind in set(map(type, objects))})


def position(chunk: Any) -> dict[str, tuple[int, int]]:
    """This rank's index in each of its process groups, and the group's size."""
    for name in _WEIGHT_SHARDS:
        if (getattr(getattr(chunk, "config", None), name, None) or 1) > 1:
            raise UnshardError(
                f"the model has {name} above 1 (tensor_parallel_num_weight_shards), which cuts "
                "its weights further than TP does. Save a checkpoint and convert that."
            )
    own = {axis: (group.rank(), group.size()) for axis, group in process_groups(chunk).items()}
    return dict.fromkeys(_GROUPS, (0, 1)) | own


def process_groups(chunk: Any) -> dict[str, Any]:
    """By axis. A dense model has none for experts."""
    found = {}
    # megatron-core 0.12 keeps no groups on the model, and the next releases differ on the name.
    own = getattr(chunk, "pg_collection", None) or getattr(chunk, "model_comm_pgs", None)
    sparse = getattr(getattr(chunk, "config", None), "num_moe_experts", None)
    for axis in _GROUPS if sparse else ("tp", "pp"):
        field, getter = _GROUPS[axis]
        if (group := getattr(own, field, None)) is None:
            from megatron.core import parallel_state

            group = getattr(parallel_state, getter)()
        found[axis] = group
    return found


def named_tensors(chunk: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and saved buffers."""
    for prefix, module in chunk.named_modules(remove_duplicate=False):
        # Float16Module casts a router's bias too, until the router's next forward pass.
        if hasattr(module, "_maintain_float32_expert_bias"):
            module._maintain_float32_expert_bias()
        unsaved = module._non_persistent_buffers_set
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            name = f"{prefix}.{key}" if prefix else key
            # TransformerEngine's way to have no bias is an empty one.
            absent = tensor is None or ("bias" in key and not tensor.numel())
            if not absent and key not in unsaved and not is_bookkeeping(name):
                yield name, tensor


def is_quantised(tensor: torch.Tensor) -> bool:
    """TransformerEngine's FP8 and FP4 parameters, whose `dtype` is that of their plain values."""
    kinds = " ".join(kind.__name__ for kind in type(tensor).__mro__).lower()
    return any(word in kinds for word in _QUANTISED)


def check_usable(name: str, tensor: torch.Tensor, writing: bool = False) -> None:
    """Refuses a tensor whose values are not plainly there."""
    kind: Any = type(tensor)
    if is_quantised(tensor) and not writing and kind.dequantize is not torch.Tensor.dequantize:
        return
    if is_quantised(tensor) or "float8" in str(tensor.dtype):
        raise UnshardError(
            f"{name} is an FP8 or other quantised parameter. Build the model with unquantised "
            "parameters (without fp8_param_gather), or go through a checkpoint."
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnshardError(
            f"{name} is a {kind.__name__}, which keeps its values where unshard cannot reach "
            "them. Save a checkpoint and convert that."
        )
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise UnshardError(
            f"{name} is offloaded: its storage is empty. Load the model back to its device first."
        )


def adapter_alpha(chunk: Any, name: str) -> float | None:
    """If `name` is an adapter's A: its scale, times its rank."""
    factor = factor_of(name, megatron=True)
    if not factor or factor.side not in ("A", "embedding_A"):
        return None
    if not factor.peft:
        return getattr(chunk.get_submodule(name.rsplit(".", 2)[0]), "alpha", None)
    layer = chunk.get_submodule(factor.module)
    if getattr(layer, "merged_adapters", None):
        raise UnshardError(
            f"PEFT has merged the adapter on {factor.module} into its weight. Give lora='base' "
            "for the weights as they are, or call unmerge_adapter() first."
        )
    if factor.adapter not in getattr(layer, "scaling", ()):
        return None
    # Not `lora_alpha`, which rsLoRA and `set_scale` depart from.
    return round(float(layer.scaling[factor.adapter] * layer.r[factor.adapter]), 12)


def dtype_of(tensor: torch.Tensor) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UnshardError(f"{tensor.dtype} is not a dtype that safetensors holds.")
    return DTYPES[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
