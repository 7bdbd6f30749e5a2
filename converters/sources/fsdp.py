"""verl's FSDP shards: `model_world_size_W_rank_R.pt`, under HF's names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing, spans
from unshard.arch.namings.transformers import STATISTICS
from unshard.converters.files.disk import names_in
from unshard.converters.files.torch_file import open_torch, well_formed
from unshard.converters.findings import about
from unshard.converters.sources.catalogue import Catalogue, Hints, Replica
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.dtensor import local_parts, mesh_size
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.lazy import LazyTensor, overlay

_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_(\d{1,6})\.pt")


class FsdpShards(Checkpoint):
    format = "fsdp"
    needs_spec = False

    @classmethod
    def detect(cls, folder: Path, names: Sequence[str]) -> bool:
        return any(map(_FILE.fullmatch, names))

    def _found(self) -> list[re.Match[str]]:
        return list(filter(None, map(_FILE.fullmatch, names_in(self.path))))

    def holds_weights(self) -> bool:
        return any(file[1] == "model" for file in self._found())

    def files(self) -> list[Path]:
        worlds = {file[2] for file in self._found() if file[1] == "model"}
        return [self.path / file[0] for file in self._found() if file[2] in worlds]

    def _rank_files(self) -> list[Path]:
        found = {(int(f[2]), int(f[3])): f[0] for f in self._found() if f[1] == "model"}
        world, *others = sorted({world for world, _ in found})
        if others:
            raise UnshardError(
                f"{self.path} holds shards of world sizes {listing([world, *others])}. "
                "Move those of the save that you want to a folder of their own."
            )
        if absent := set(range(world)) - {rank for _, rank in found}:
            raise UnshardError(
                f"{self.path} lacks rank {spans(absent)} of {world} "
                f"(model_world_size_{world}_rank_{min(absent)}.pt). After a run on several "
                "machines, gather the files from all of them."
            )
        if beyond := [name for (_, rank), name in found.items() if rank >= world]:
            raise UnshardError(f"{self.path / beyond[0]} is no rank of {world}. Remove it.")
        return [self.path / name for _, name in sorted(found.items())]

    def read(self, hints: Hints) -> Catalogue:
        paths = self._rank_files()
        catalogue = Catalogue(naming="hf", layout={"world": len(paths)})
        parts: dict[str, list[LazyTensor]] = defaultdict(list)
        unshown = set()
        for path in paths:
            with catalogue.problems.noted(), open_torch(path) as file, well_formed("state dict"):
                for name, value in file.root.items():
                    if not name.endswith("_extra_state"):
                        with about(name):
                            parts[name] += local_parts(file, value)
                            if len(parts[name]) == 1 and mesh_size(value) not in (None, len(paths)):
                                unshown.add(name)
        catalogue.problems.refuse()
        for name, found in parts.items():
            with catalogue.problems.noted(name):
                catalogue.tensors[name] = _whole(name, found, name in unshown, catalogue.replicas)
        return catalogue


def _whole(
    name: str, parts: list[LazyTensor], unshown: bool, replicas: list[Replica]
) -> LazyTensor:
    """`unshown`: its mesh lacks some of the ranks, and nothing says that those hold copies."""
    if not parts:
        raise UnshardError("no rank holds any of it. Use another save.")
    kept: dict[tuple[tuple[range, ...], ...], LazyTensor] = {}
    for part in parts:
        first = kept.setdefault(tuple(piece.box for piece in part.pieces), part)
        if first is not part and part.pieces:
            box = part.pieces[0].box
            statistic = name.rpartition(".")[2] in STATISTICS
            # A whole parameter may be one rank's share of something that was cut by hand.
            inferred = (unshown or box == tuple(map(range, part.shape))) and not statistic
            replicas.append(Replica(name, first.crop(box), part.crop(box), inferred, statistic))
    whole = overlay(list(kept.values()))
    if fault := tiling_fault(whole):
        raise UnshardError(f"{fault}. A rank's file is a copy of another's, or from another save.")
    return whole
