"""verl's FSDP shards: `model_world_size_W_rank_R.pt`, under HF's names."""

import re
from collections.abc import Sequence

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.rank_shards import read_ranks
from unshard.converters.sources.trainer_state import other_weights_in_file
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath

_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_(\d{1,6})\.pt")


class FsdpShards(Checkpoint):
    """A folder with one file of FSDP shards for each rank."""

    format = "fsdp"
    needs_spec = False
    state_beside = "nothing"

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(_FILE.fullmatch, names))

    def _found(self) -> list[re.Match[str]]:
        return list(filter(None, map(_FILE.fullmatch, names_in(self.path))))

    def holds_weights(self) -> bool:
        return any(file[1] == "model" for file in self._found())

    def files(self) -> list[StoragePath]:
        worlds = {file[2] for file in self._found() if file[1] == "model"}
        return [self.path / file[0] for file in self._found() if file[2] in worlds]

    def _rank_files(self) -> list[StoragePath]:
        """Return each rank's file of weights in order, and refuse a save that lacks any."""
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
            raise UnshardError(f"{self.path / beyond[0]} is not one of {world} ranks. Remove it.")
        return [self.path / name for _, name in sorted(found.items())]

    def read(self, hints: Hints) -> Catalogue:
        catalogue = read_ranks(self._rank_files())
        for file in self._found():
            # Every rank's files have the same keys, so the first rank's stand for all.
            if (
                file[1] != "model"
                and int(file[3]) == 0
                and int(file[2]) == catalogue.parallel_sizes["world"]
            ):
                catalogue.others += other_weights_in_file(self.path / file[0], under=file[1])
        return catalogue
