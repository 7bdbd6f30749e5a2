"""The formats in which megatron-core's releases store a distributed optimizer's state."""

import re
from collections.abc import Collection, Mapping

import megatron.core
from megatron.core.optimizer import distrib_optimizer

from unshard.converters.tensors.lazy import Shape
from unshard.tools.manager.dist_io import State

RELEASE = tuple(map(int, re.findall(r"\d+", megatron.core.__version__)[:2]))
KIND = "distrib_optim_sharding_type"
BY_BUCKET = "dp_reshardable"
"""State that follows the gradient buffers, and loads only at the same model-parallel layout."""
BY_PARAMETER = "fully_reshardable"
"""State that loads at any layout, and is gathered over the data-parallel ranks to be saved."""
FLATTENED = "fully_sharded_model_space"
"""The format that megatron-core 0.12 and 0.13 write."""

_DTYPE = re.compile(r"\.dtype_.*(?=\.bucket_idx_)")
_KNOWS_NEW_KEYS = hasattr(distrib_optimizer, "get_legacy_grad_dtypes")


def metadata(kind: str | None) -> State:
    """Return the metadata that asks Megatron for the format `kind`."""
    return {KIND: kind} if kind else {}


def metadata_as_stored(kind: str | None, keys: Collection[str]) -> State:
    """Return the metadata that makes Megatron ask for the keys that a checkpoint has.

    The keys themselves show which version of the format they follow, whoever saved them.
    """
    found = metadata(kind) | {
        "chained_optim_avoid_prefix": not any(key.startswith("chained_") for key in keys),
        "checkpoint_version": 3.1 if _has_new_keys(keys) else 3.0,
    }
    if _KNOWS_NEW_KEYS:
        found["legacy_grad_dtypes"] = distrib_optimizer.get_legacy_grad_dtypes(keys)
    return found


def unreadable(kind: str | None, keys: Collection[str]) -> str:
    """Return why the installed megatron-core cannot read the state, or an empty string."""
    installed = f"and this is {megatron.core.__version__}"
    if kind == FLATTENED and RELEASE >= (0, 16):
        return f"its format, {kind}, is read by megatron-core up to 0.15, {installed}"
    if kind in (BY_BUCKET, BY_PARAMETER) and RELEASE < (0, 14):
        return f"its format, {kind}, is read by megatron-core from 0.14, {installed}"
    if _has_new_keys(keys) and RELEASE < (0, 20):
        return f"its keys are read by megatron-core from 0.20, {installed}"
    return ""


def buckets(shapes: Mapping[str, Shape]) -> set[tuple[str, Shape]]:
    """Return the names and shapes of the state's tensors, named alike for every release."""
    return {(_DTYPE.sub("", key), shape) for key, shape in shapes.items() if _DTYPE.search(key)}


def _has_new_keys(keys: Collection[str]) -> bool:
    return any(".dtype_param_" in key for key in keys)
