"""megatron-core's `torch_dist`: whole tensors, mostly stacked over layers and experts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.language.spec import MOST_LAYERS
from unshard.converters.catalogue import MOST_TENSORS, Catalogue, Hints
from unshard.converters.files.disk import read_json
from unshard.converters.files.torch_file import open_torch
from unshard.converters.problems import about
from unshard.converters.sources import names, settings
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.dcp import Dcp, is_dcp
from unshard.converters.tensors import LazyTensor, concat, rows

MARKER = "metadata.json"
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)*(optimizer|opt_param_scheduler|rng_state|rerun_state)")
_STACKED = re.compile(r"(decoder\.layers)\.(?!\d+\.)(.+)", re.DOTALL)
_CANONICAL_HALF = re.compile(r"(.+\.adapter_(?:gate|up))\.linear_out\.weight", re.DOTALL)


class TorchDist(Checkpoint):
    format = "torch_dist"

    @classmethod
    def detect(cls, folder: Path, names: Sequence[str]) -> bool:
        if "common.pt" in names or MARKER not in names:
            return "common.pt" in names
        try:
            # Other trainers give this name to their own notes.
            return "sharded_backend" in read_json(folder / MARKER)
        except UnshardError:
            return is_dcp(names)

    @cached_property
    def _dcp(self) -> Dcp:
        if not (self.path / MARKER).exists():
            raise UnshardError(
                f"{self.path} has no {MARKER}, which Megatron writes last: the save never "
                "finished. Use an earlier one."
            )
        backend = read_json(self.path / MARKER).get("sharded_backend")
        if type(backend) is not str:
            raise UnshardError(f"{self.path / MARKER} names no sharded_backend. Copy it again.")
        if backend != "torch_dist":
            raise UnshardError(
                f"{self.path} is in Megatron's {backend} format, which unshard does not read. "
                "Save it again with `--ckpt-format torch_dist`."
            )
        return Dcp(self.path)

    def _keys(self) -> list[str]:
        keys = self._dcp.tensor_keys
        return [key for key in keys if not (_NOT_WEIGHTS.match(key) or names.is_bookkeeping(key))]

    def holds_weights(self) -> bool:
        return bool(self._keys())

    def settings(self) -> Mapping[str, Any]:
        if (self.path / "common.pt").exists():
            with open_torch(self.path / "common.pt") as file:
                common = file.root
        else:
            saved = self._dcp.saved_object("common_state/shard_0_1")
            common = saved[0] if type(saved) is list and saved else None
        return settings.from_args(common.get("args")) if type(common) is dict else {}

    def files(self) -> list[Path]:
        own = (self.path / name for name in (MARKER, "common.pt", "integrity.json"))
        return [*self._dcp.files(), *filter(Path.exists, own)]

    def read(self, hints: Hints) -> Catalogue:
        catalogue = Catalogue(naming="megatron")
        stored = self._dcp.tensors(self._keys(), catalogue.problems)
        with about(self.path):
            _check_count(stored)
        for key, tensor in stored.items():
            for name, layer in _per_layer(names.canonical(key), tensor):
                for whole_name, whole in names.per_expert(name, layer, hints.experts):
                    catalogue.add(whole_name, whole)
        tensors = catalogue.tensors
        for name in list(tensors):
            if name.endswith("_w") and (up := name[:-1] + "v") in tensors:
                with catalogue.problems.noted(name):
                    catalogue.add(name[:-2], concat([tensors.pop(name), tensors.pop(up)]))
            elif half := _CANONICAL_HALF.fullmatch(name):
                down = tensors.get(f"{half[1]}.linear_in.weight")
                tensors[name] = _in_row_order(tensors[name], _row_chunks(down) if down else 1)
        catalogue.layout = _layout(tensors)
        return catalogue


def _check_count(stored: Mapping[str, LazyTensor]) -> None:
    """A few bytes of metadata can claim millions of layers and experts."""
    count = 0
    for key, tensor in stored.items():
        stacked = bool(_STACKED.fullmatch(key)) + names.is_grouped(key)
        count += prod(tensor.shape[:stacked])
        if count > MOST_TENSORS:
            raise UnshardError(f"with {key}, it holds over {MOST_TENSORS:,} tensors, the limit.")


def _per_layer(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    stacked = _STACKED.fullmatch(name)
    if not stacked or not tensor.shape:
        yield name, tensor
        return
    if tensor.shape[0] > MOST_LAYERS:
        raise UnshardError(f"{name} claims {tensor.shape[0]:,} layers; the limit is {MOST_LAYERS}.")
    for layer, part in enumerate(tensor.unstack()):
        yield f"{stacked[1]}.{layer}.{stacked[2]}", part


def _row_chunks(tensor: LazyTensor) -> int:
    return len({piece.box[:1] for piece in tensor.pieces})


def _in_row_order(tensor: LazyTensor, tp: int) -> LazyTensor:
    """Undoes the gate/up split that Megatron also applies to a lone gate or up adapter."""
    if tp < 2 or _row_chunks(tensor) != 2 * tp:
        return tensor
    size = tensor.shape[0] // (2 * tp)
    order = (half * tp + rank for rank in range(tp) for half in (0, 1))
    return rows(tensor, (range(chunk * size, (chunk + 1) * size) for chunk in order))


def _layout(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """Only the TP size shows in the chunks."""
    for name, tensor in tensors.items():
        if name.endswith(("linear_proj.weight", "linear_proj.adapter.linear_in.weight")):
            return {"tp": len({piece.box[1:] for piece in tensor.pieces})}
    return {}
