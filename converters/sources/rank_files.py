"""Megatron's files of one rank each: `mp_rank_TT[_PPP][_EEE]`, from Megatron-LM and verl."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.catalogue import Catalogue, Hints
from unshard.converters.files.disk import names_in
from unshard.converters.files.torch_file import TorchFile, open_torch, well_formed
from unshard.converters.problems import Problems, about
from unshard.converters.sources import names, settings
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.ranks import LAST, Chunk, merge
from unshard.converters.tensors import LazyTensor

_RANK = r"mp_rank_(\d{2,3})(?:_(\d{3}))?(?:_(\d{3}))?"
_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


@dataclass(frozen=True)
class _File:
    numbers: tuple[int, ...]
    chunks: list[dict[str, LazyTensor]]
    iteration: Any


class RankFiles(Checkpoint):
    format = "mp_rank"
    _pattern = re.compile(_RANK)

    @classmethod
    def detect(cls, folder: Path, names: Sequence[str]) -> bool:
        return any(map(cls._pattern.fullmatch, names))

    @cached_property
    def _paths(self) -> dict[tuple[int, ...], Path]:
        """The file of each rank. verl leaves empty rank folders behind when it loads."""
        paths = {}
        for rank in filter(None, map(self._pattern.fullmatch, names_in(self.path))):
            if path := self._file_of(self.path / rank[0]):
                paths[tuple(int(number) for number in rank.groups() if number)] = path
        return paths

    def _file_of(self, entry: Path) -> Path | None:
        held = names_in(entry)
        return next((entry / n for n in ("model_optim_rng.pt", "model.pt") if n in held), None)

    def holds_weights(self) -> bool:
        return bool(self._paths)

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        problems = Problems()
        for path in self._paths.values():
            with problems.noted(), open_torch(path) as file:
                return settings.from_args(file.root.get("args")) if type(file.root) is dict else {}
        raise UnshardError(*problems)

    def settings(self) -> Mapping[str, Any]:
        return self._settings

    def files(self) -> list[Path]:
        optimizers = (path.with_name("distrib_optim.pt") for path in self._paths.values())
        return [*self._paths.values(), *filter(Path.exists, optimizers)]

    def read(self, hints: Hints) -> Catalogue:
        problems, files = Problems(), []
        for numbers, path in self._paths.items():
            with problems.noted(), open_torch(path) as file, well_formed("checkpoint"):
                iteration = file.root.get("iteration") if type(file.root) is dict else None
                chunks = [_tensors(file, state) for state in _state_dicts(file.root)]
                files.append(_File(numbers, chunks, iteration if type(iteration) is int else None))
        problems.refuse()
        with about(self.path):
            if len({(len(f.numbers), len(f.chunks), f.iteration) for f in files}) > 1:
                raise UnshardError(
                    "its rank files differ in iteration or layout, so they are from several "
                    "saves. Keep those of one."
                )
            run = self.settings()
            stated = {axis: run[key] for axis, key in _SIZES.items() if type(run.get(key)) is int}
            stated = {axis: size for axis, size in stated.items() if 0 < size <= 1000}
            axes = ("tp", "ep") if _second_is_ep(files, stated, hints) else ("tp", "pp", "ep")
            places = [dict(zip(axes, file.numbers)) for file in files]
            parts = [
                Chunk(tensors=tensors, vpp=vpp, **place)
                for file, place in zip(files, places)
                for vpp, tensors in enumerate(file.chunks)
            ]
            return merge(parts, hints, stated)


class AdapterFiles(RankFiles):
    """verl 0.7's LoRA adapters: the same ranks, as flat files."""

    format = "mp_rank adapters"
    _pattern = re.compile(_RANK + r"_adapter\.pt")

    def _file_of(self, entry: Path) -> Path | None:
        return entry


def _state_dicts(root: Any) -> list[Any]:
    """One for each virtual stage."""
    if type(root) is list and root:
        return root
    for key in ("model", "adapter_state_dict"):
        if key in root:
            return root[key] if type(root[key]) is list else [root[key]]
    stages: list[Any] = []
    while f"model{len(stages)}" in root:
        stages.append(root[f"model{len(stages)}"])
    if not stages:
        raise UnshardError("it holds no model weights. Use a save that includes the model.")
    return stages


def _tensors(file: TorchFile, state: dict[str, Any]) -> dict[str, LazyTensor]:
    if "language_model" in state:
        raise UnshardError(
            "this is a pre-core Megatron model, which unshard does not read. Convert it to "
            "megatron-core with Megatron-LM's tools/checkpoint/convert.py first."
        )
    tensors = {}
    for name, value in state.items():
        if value is not None and not names.is_bookkeeping(name):
            with about(name):
                tensors[names.canonical(name)] = file.tensor(value)
    return tensors


def _second_is_ep(files: list[_File], stated: dict[str, int], hints: Hints) -> bool:
    """`mp_rank_00_001` names a pipeline stage, or an expert rank if there is only one stage."""
    if len(files[0].numbers) != 2 or not hints.experts:
        return False
    if "pp" in stated:
        return stated["pp"] == 1
    first = Chunk(tensors=files[0].chunks[0])
    if any(".adapter." not in name for name in first.tensors):
        return names.EMBEDDING in first.tensors and any(name in first.tensors for name in LAST)
    return hints.scope.size("num_hidden_layers") - 1 in first.layers("decoder.layers")
