"""Look inside the torch modules of a job: their wrappers, tensors, adapters and settings."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.arch.megatron.settings import INTERLEAVES_DENSE, TIED
from unshard.arch.names.adapters import factor_of
from unshard.converters.configs.rotary_table import FREQUENCIES
from unshard.converters.configs.run_args import plain
from unshard.converters.live.torch_tensors import is_offloaded

_GROUPS = {
    "tp": ("tp", "get_tensor_model_parallel_group"),
    "pp": ("pp", "get_pipeline_model_parallel_group"),
    "ep": ("ep", "get_expert_model_parallel_group"),
    "etp": ("expt_tp", "get_expert_tensor_parallel_group"),
}
"""For each axis, its field in a Megatron model's groups and its getter in `parallel_state`."""
_WEIGHT_SHARDS = "gtp_weight_remat_size", "expert_gtp_weight_remat_size"
_ON_THE_MODEL = (
    "rotary_base",
    "rotary_percent",
    "position_embedding_type",
    "hybrid_layer_pattern",
    TIED,
)
"""The settings that Megatron keeps as attributes of the model, not in its config."""


def layers_of(models: Any) -> Iterator[list[Any]]:
    """Yield each model's wrappers from the outside in, followed by the bare model."""
    many = isinstance(models, list | tuple | torch.nn.ModuleList)
    chunks = list(models) if many else [models]
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise UnshardError("the model must be a torch module, or a list of one per virtual stage.")
    for model in chunks:
        layers = []
        while model is not None:
            layers.append(model)
            inner = (model._modules.get(name) for name in ("module", "_orig_mod"))
            model = next((module for module in inner if module is not None), None)
        yield layers


def unwrap(models: Any) -> list[Any]:
    """Return the bare chunks inside any DDP or other wrapper, in the order of their stages."""
    chunks = [layers[-1] for layers in layers_of(models)]
    return sorted(chunks, key=lambda chunk: getattr(chunk, "vp_stage", None) or 0)


def is_megatron(chunks: list[Any]) -> bool:
    """Tell whether a model is laid out by Megatron, and not under transformers' names.

    A model that has neither library's classes is Megatron's if the job has started Megatron.
    """
    kinds = {type(module) for chunk in chunks for module in chunk.modules()}
    bases = {base for kind in kinds for base in kind.__mro__}
    if any(base.__module__.startswith("megatron.") for base in bases):
        return True
    if any(base.__name__ in ("PreTrainedModel", "FSDPModule") for base in bases):
        return False
    state = sys.modules.get("megatron.core.parallel_state")
    return bool(state and state.model_parallel_is_initialized())


def named_tensors(chunk: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and the buffers that a checkpoint would hold. A tied one comes twice."""
    for prefix, module in chunk.named_modules(remove_duplicate=False):
        # Float16Module casts a router's bias too, until the router's next forward pass.
        if hasattr(module, "_maintain_float32_expert_bias"):
            module._maintain_float32_expert_bias()
        unsaved = module._non_persistent_buffers_set
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            # TransformerEngine's way to have no bias is an empty one.
            absent = tensor is None or ("bias" in key and not tensor.numel())
            if not absent and key not in unsaved:
                yield f"{prefix}.{key}" if prefix else key, tensor


def adapter_alpha(chunk: Any, name: str, rslora: bool = False) -> float | None:
    """Return the alpha of an adapter, if `name` is that adapter's A.

    With `rslora`, the adapter's scale is this alpha over the root of the rank, not over the rank.
    """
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
    # The layer's `lora_alpha` would be wrong after `set_scale`.
    rank = layer.r[factor.adapter]
    return round(float(layer.scaling[factor.adapter] * (rank**0.5 if rslora else rank)), 12)


def run_fields(chunk: Any) -> dict[str, Any]:
    """Return a Megatron model's settings as plain data. verl's old modules have almost none."""
    config = getattr(chunk, "config", None)
    own = vars(config) if hasattr(config, "tensor_model_parallel_size") else {}
    language = next((m for m in chunk.modules() if hasattr(m, "position_embedding_type")), chunk)
    attributes = {name: getattr(language, name, None) for name in _ON_THE_MODEL}
    fields = plain({**own, **{name: v for name, v in attributes.items() if v is not None}})
    if "rotary_base" in own and (
        own.get("multi_latent_attention") or type(own["rotary_base"]) is tuple
    ):
        fields["rotary_base"] = own["rotary_base"]
    if frequencies := _frequencies(getattr(language, "rotary_pos_emb", None)):
        fields[FREQUENCIES] = frequencies
    if os.environ.get(INTERLEAVES_DENSE) == "1":
        fields[INTERLEAVES_DENSE] = True
    activation = getattr(own.get("activation_func"), "__name__", None)
    return fields | ({"activation_func": activation} if activation else {})


def _frequencies(rotary: Any) -> list[float]:
    """Return the table of Megatron's own rotary module. Other classes use theirs in other ways."""
    table, kind = getattr(rotary, "inv_freq", None), type(rotary)
    is_megatrons = kind.__name__ == "RotaryEmbedding" and kind.__module__.startswith(
        "megatron.core"
    )
    if not is_megatrons or table is None or table.dim() != 1 or is_offloaded(table):
        return []
    interpolation = rotary.seq_len_interpolation_factor or 1
    return [frequency / interpolation for frequency in table.tolist()]


def packages(chunks: list[Any]) -> list[str]:
    """Return the Python modules of a model's classes, which show the library that built it."""
    objects = (o for chunk in chunks for o in (getattr(chunk, "config", None), *chunk.modules()))
    return sorted({kind.__module__ for kind in set(map(type, objects))})


def position(chunk: Any) -> dict[str, tuple[int, int]]:
    """Return, for each of Megatron's axes, this rank's index and the axis's size."""
    for name in _WEIGHT_SHARDS:
        if (getattr(getattr(chunk, "config", None), name, None) or 1) > 1:
            raise UnshardError(
                f"the model has {name} above 1 (tensor_parallel_num_weight_shards), which cuts "
                "its weights further than TP does. Save a checkpoint and convert that."
            )
    own = {axis: (group.rank(), group.size()) for axis, group in process_groups(chunk).items()}
    return dict.fromkeys(_GROUPS, (0, 1)) | own


def process_groups(chunk: Any) -> dict[str, Any]:
    """Return a Megatron model's process groups by axis. A dense model has none for experts."""
    if not dist.is_initialized():
        raise UnshardError("torch.distributed is not initialised. Call this inside the job.")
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
