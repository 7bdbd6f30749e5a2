"""Refuse a checkpoint whose pickles would run code, before Megatron loads them.

Megatron and torch unpickle `.metadata`, `common.pt` and each saved object with few restrictions,
and TransformerEngine unpickles the bytes of each `_extra_state` again. The screen uses the same
parsers as they do, restricted to data classes, so that no file can look harmless to the screen and
mean something else to the loader.
"""

import dataclasses
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from unshard.arch import UnshardError
from unshard.converters.files.dcp import METADATA
from unshard.converters.sources.torch_dist import COMMON, require_torch_dist
from unshard.converters.storage.inputs import inside, opened, read_at

_RECIPES = "transformer_engine.common.recipe"
_MODULES_OF_RECORDS = {
    "torch.distributed.checkpoint.filesystem",
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.planner",
    _RECIPES,
}
"""The dataclasses, enums and named tuples that these modules define only hold data."""
_HARMLESS = re.compile(
    r"collections OrderedDict|torch Size|torch\.serialization _get_layout"
    r"|torch\._utils _rebuild_tensor_v2|pathlib(\._local)? (Pure)?PosixPath"
    r"|numpy dtype|numpy\._?core\.multiarray scalar"
    r"|megatron\.core\.dist_checkpointing\.strategies\.torch MCore(Metadata|SavePlan)"
    r"|megatron\.core\.extensions\.transformer_engine TEDelayedScaling"
)
_NESTED_LOADS = "torch.storage _load_from_bytes", "megatron.core.safe_globals safe_load_from_bytes"
_rebuild_array: Any = np.empty(0).__reduce__()[0]
_IN_RNG_STATES = (
    np.ndarray,
    np.dtype,
    type(np.dtype("uint32")),
    (_rebuild_array, "numpy.core.multiarray._reconstruct"),
    (_rebuild_array, "numpy._core.multiarray._reconstruct"),
    torch.Generator,
)
_REFUSAL = "which could run code, so the checkpoint is not loaded"


class _DataUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function that does more than hold data."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module} {name}" in _NESTED_LOADS:
            return _torch_load
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if _HARMLESS.fullmatch(f"{module} {name}") or _is_record(found):
            return super().find_class(module, name)
        if isinstance(found, torch.dtype):
            return found
        raise UnshardError(
            f"its pickle names {module}.{name}, {_REFUSAL}. `unshard convert` reads the weights "
            "without running anything."
        )


def read_metadata(folder: Path) -> Metadata:
    """Return the `.metadata` of a `dist_checkpointing` folder, without running any code in it."""
    with opened(folder / METADATA) as (fd, size):
        metadata: Metadata = _DataUnpickler(BytesIO(read_at(fd, 0, size))).load()
    return metadata


def screen(folder: Path, rank: int, world: int) -> None:
    """Refuse the folder if one of this rank's share of its pickles could run code."""
    require_torch_dist(folder)  # Megatron would read another backend's files, which go unscreened.
    metadata = read_metadata(folder)
    objects = [
        (index.fqn, stored)
        for index, stored in metadata.storage_data.items()
        if type(metadata.state_dict_metadata.get(index.fqn)) is not TensorStorageMetadata
    ]
    with _rng_states_allowed():
        if rank == 0 and (folder / COMMON).exists():
            with opened(folder / COMMON) as (fd, size):
                _screen_extra_states(COMMON, _torch_load(read_at(fd, 0, size)))
        for key, stored in objects[rank::world]:
            with opened(inside(folder, stored.relative_path)) as (fd, _):
                if getattr(stored, "transform_descriptors", None):
                    raise UnshardError(f"{key} is compressed. Save it without extensions.")
                _screen_extra_states(key, _torch_load(read_at(fd, stored.offset, stored.length)))


def _is_record(found: object) -> bool:
    if not isinstance(found, type) or found.__module__ not in _MODULES_OF_RECORDS:
        return False
    return dataclasses.is_dataclass(found) or issubclass(found, Enum | tuple)


def _torch_load(data: bytes) -> Any:
    """Load what `torch.save` wrote, with torch's own restricted unpickler."""
    try:
        return torch.load(BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UnshardError(
            f"its pickle names {named[1] if named else 'more than plain data'}, {_REFUSAL}. If the "
            "class is your own, allow it with torch.serialization.add_safe_globals."
        ) from None


@contextmanager
def _rng_states_allowed() -> Iterator[None]:
    # Leaving the context forgets its classes, so those that Megatron has allowed stay out of it.
    allowed = torch.serialization.get_safe_globals()
    wanted: list[Any] = [kind for kind in (*_IN_RNG_STATES, BytesIO) if kind not in allowed]
    with torch.serialization.safe_globals(wanted):
        yield


def _screen_extra_states(key: str, value: Any) -> None:
    """Screen the pickles that TransformerEngine keeps as bytes under `_extra_state` keys."""
    if isinstance(value, dict):
        for name, item in value.items():
            _screen_extra_states(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value:
            _screen_extra_states(key, item)
    elif "_extra_state" in key and _RECIPES in sys.modules:
        if isinstance(value, BytesIO) and value.getvalue():
            _torch_load(value.getvalue())
        elif isinstance(value, torch.Tensor) and value.numel():
            _DataUnpickler(BytesIO(value.detach().numpy().tobytes())).load()
