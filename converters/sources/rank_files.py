"""Megatron's one file for each rank, `mp_rank_TT[_PPP][_EEE]`, from Megatron-LM and verl."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.expr import MOST_LAYERS
from unshard.arch.megatron.modules import PRE_CORE_ROOT, canonical, is_bookkeeping
from unshard.arch.megatron.settings import PARALLEL_SIZES
from unshard.converters.configs import run_args
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import TorchFile, open_torch, read_archive, well_formed
from unshard.converters.findings import Problems, about
from unshard.converters.sources.catalogue import MOST_TENSORS, Catalogue, Hints, ModelChunk
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.trainer_state import other_weights
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import LazyTensor

_RANK = r"mp_rank_(\d{2,3})(?:_(\d{3}))?(?:_(\d{3}))?"
_FILES = "model_optim_rng.pt", "model.pt", "model_rng.pt"


@dataclass(frozen=True)
class _File:
    """One rank's file. `numbers` are those in its name, and `chunks` are its virtual stages."""

    path: StoragePath
    numbers: tuple[int, ...]
    chunks: list[dict[str, LazyTensor]]
    iteration: int | None
    writer: int | None
    """The global rank that wrote the file, which only Megatron-LM records."""


class RankFiles(Checkpoint):
    """A Megatron save with an `mp_rank_*` folder for each model-parallel rank."""

    format = "mp_rank"
    _pattern = re.compile(_RANK)

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(cls._pattern.fullmatch, names))

    @cached_property
    def _paths(self) -> dict[tuple[int, ...], StoragePath]:
        """The file of each rank. verl leaves empty rank folders behind when it loads."""
        paths = {}
        for rank in filter(None, map(self._pattern.fullmatch, names_in(self.path))):
            if path := self._file_of(self.path / rank[0]):
                paths[tuple(int(number) for number in rank.groups() if number)] = path
        return paths

    def _file_of(self, entry: StoragePath) -> StoragePath | None:
        held = names_in(entry)
        return next((entry / name for name in _FILES if name in held), None)

    def holds_weights(self) -> bool:
        return bool(self._paths)

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        problems = Problems()
        for path in self._paths.values():
            with problems.collecting(), open_torch(path) as file, well_formed("checkpoint"):
                # Refuse a model that cannot be read now, before the user is asked for a config.
                _state_dicts(file.root)
                return run_args.from_args(file.root.get("args")) if type(file.root) is dict else {}
        raise UnshardError(*problems)

    def settings(self) -> Mapping[str, Any]:
        return self._settings

    def files(self) -> list[StoragePath]:
        optimizers = (path.with_name("distrib_optim.pt") for path in self._paths.values())
        return [*self._paths.values(), *(path for path in optimizers if path.exists())]

    def read(self, hints: Hints) -> Catalogue:
        problems, files, others = Problems(), [], dict[str, None]()
        archives = read_ahead(read_archive, self._paths.values())
        for numbers, (path, fetch) in zip(self._paths, archives, strict=True):
            with problems.collecting():
                archive = fetch()
                with about(path), well_formed("checkpoint"):
                    file = TorchFile(archive)
                    stages = _state_dicts(file.root)
                    chunks = [_tensors(file, state) for state in stages]
                    files.append(_File(path, numbers, chunks, *_origin(file.root)))
                    others |= dict.fromkeys(other_weights(file.root, but=stages))
        problems.refuse()
        run = self.settings()
        sizes = {axis: run.get(PARALLEL_SIZES[axis]) for axis in ("tp", "pp", "ep", "etp")}
        stated = {
            axis: size for axis, size in sizes.items() if type(size) is int and 0 < size <= 1000
        }
        with about(self.path):
            _check_one_save(files)
            _check_order(files, stated.get("tp"))
        # Unless both PP and EP are above 1, a folder's name has a number for only one of them.
        two = len(files[0].numbers) == 2
        axes = ("tp", "ep") if two and stated.get("pp") == 1 else ("tp", "pp", "ep")
        return Catalogue(
            naming="megatron",
            parallel_sizes=stated,
            others=list(others),
            pp_may_be_ep=two and "pp" not in stated,
            chunks=[
                ModelChunk(tensors=tensors, vpp=vpp, **dict(zip(axes, file.numbers)))
                for file in files
                for vpp, tensors in enumerate(file.chunks)
            ],
        )


class AdapterFiles(RankFiles):
    """verl 0.7's LoRA adapters: the same ranks, as flat files."""

    format = "mp_rank adapters"
    adapter = True
    _pattern = re.compile(_RANK + r"_adapter\.pt")

    def _file_of(self, entry: StoragePath) -> StoragePath | None:
        return entry


def _state_dicts(root: Any) -> list[dict[str, Any]]:
    """Return the model's state dict for each virtual stage."""
    if type(root) is list:
        stages = root
    elif (saved := root.get("model", root.get("adapter_state_dict"))) is not None:
        stages = saved if type(saved) is list else [saved]
    else:
        stages = []
        while f"model{len(stages)}" in root:
            stages.append(root[f"model{len(stages)}"])
    if not stages:
        raise UnshardError("it holds no model weights. Use a save that includes the model.")
    # Stages can share one dict, so the pickle's own limits do not bound this.
    if len(stages) > MOST_LAYERS or sum(map(len, stages)) > MOST_TENSORS:
        raise UnshardError(
            f"it holds over {MOST_LAYERS:,} virtual stages or {MOST_TENSORS:,} tensors, the limits."
        )
    if any(PRE_CORE_ROOT in stage for stage in stages):
        raise UnshardError(
            "this is a pre-core Megatron model, which unshard does not read. Convert it to "
            "megatron-core with Megatron-LM's tools/checkpoint/convert.py first."
        )
    return stages


def _origin(root: Any) -> tuple[int | None, int | None]:
    """Return the iteration and the writer's global rank, as far as the file records them."""
    if type(root) is not dict:
        return None, None
    args = root.get("args")
    iteration, rank = (
        root.get("iteration"),
        args.fields.get("rank") if type(args) is Record else None,
    )
    return iteration if type(iteration) is int else None, rank if type(rank) is int else None


def _tensors(file: TorchFile, state: dict[str, Any]) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for name, value in state.items():
        if value is not None and not is_bookkeeping(name):
            with about(name):
                tensor = file.tensor(value)
                if tensors.setdefault(canonical(name), tensor) != tensor:
                    raise UnshardError(
                        f"another tensor of the file is also {canonical(name)}. Save only one."
                    )
    return tensors


def _check_one_save(files: list[_File]) -> None:
    """Refuse files that differ in their iteration or layout."""
    kinds = {(len(file.numbers), len(file.chunks), file.iteration): file for file in files}
    if len(kinds) > 1:
        raise UnshardError(
            f"{listing(map(_name, kinds.values()))} differ in iteration or layout, so they are "
            "from several saves. Keep the rank folders of one."
        )


def _check_order(files: list[_File], tp: int | None) -> None:
    """Refuse files that were swapped, as the global ranks that wrote them show.

    Megatron counts its ranks through TP first, and upwards along every other axis.
    """
    writers = {file.writer: file for file in files if file.writer is not None}
    # A tool that writes every file from one process gives them all one rank.
    if len(writers) < len(files):
        return
    last: dict[tuple[int | None, ...], tuple[int, ...]] = {}
    for writer, file in sorted(writers.items()):
        at = file.numbers
        # Each line is the set of files that differ from this one along only one axis.
        lines = [(*at[:axis], None, *at[axis + 1 :]) for axis in range(len(at))]
        if (tp and writer % tp != at[0]) or any(last.get(line, at) > at for line in lines):
            order = (f"{_name(f)} by {rank}" for rank, f in sorted(writers.items()))
            raise UnshardError(
                f"its files were swapped or renamed: {_name(file)} is out of order among the "
                f"global ranks that wrote them ({listing(order)}). Put each back in its folder."
            )
        last |= dict.fromkeys(lines, at)


def _name(file: _File) -> str:
    return file.path.name if file.path.name not in _FILES else file.path.parent.name
