"""The `.bin` files of Accelerate's FSDP: a model's whole state dict, or one file for each rank."""

import re
from collections.abc import Sequence

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.rank_shards import read_ranks
from unshard.converters.sources.torch_save import read_torch_save
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath

_FILE = re.compile(r"pytorch_model_fsdp(?:_(?P<model>\d{1,6}))?(?:_rank(?P<rank>\d{1,6}))?\.bin")


class AccelerateFiles(Checkpoint):
    """A folder with the model files of Accelerate's `save_state` under FSDP."""

    format = "accelerate"
    needs_spec = False

    def __init__(self, path: StoragePath, named: str = "") -> None:
        """Open a folder. If it holds several models, `named` is a file of the one to read."""
        super().__init__(path)
        self._named = _FILE.fullmatch(named)

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(_FILE.fullmatch, names))

    @classmethod
    def from_file(cls, file: StoragePath) -> Checkpoint | None:
        return cls(file.parent, file.name) if _FILE.fullmatch(file.name) else None

    def _found(self) -> list[re.Match[str]]:
        """Return the files of the one model that is meant."""
        saves: dict[tuple[str | None, bool], list[re.Match[str]]] = {}
        for file in filter(None, map(_FILE.fullmatch, names_in(self.path))):
            saves.setdefault(_save_of(file), []).append(file)
        if self._named and _save_of(self._named) in saves:
            return saves[_save_of(self._named)]
        if len(saves) != 1:
            names = listing(self.path / files[0][0] for files in saves.values())
            raise UnshardError(f"{self.path} holds several models. Name the file of one: {names}")
        return saves.popitem()[1]

    def files(self) -> list[StoragePath]:
        return [self.path / file[0] for file in self._found()]

    def _rank_files(self) -> list[StoragePath]:
        found = {int(file["rank"]): file for file in self._found()}
        if not next(iter(found.values()))["model"]:
            raise UnshardError(
                f"{self.path} holds FSDP's LOCAL_STATE_DICT, whose flat parameters record no names "
                "or shapes. Save with SHARDED_STATE_DICT or FULL_STATE_DICT."
            )
        if absent := set(range(max(found))) - set(found):
            raise UnshardError(
                f"{self.path} lacks rank {spans(absent)}. After a run on several machines, gather "
                "the files from all of them."
            )
        return [self.path / found[rank][0] for rank in sorted(found)]

    def read(self, hints: Hints) -> Catalogue:
        first = self._found()[0]
        if first["rank"] is None:
            return read_torch_save(self.path / first[0], hints)
        catalogue = read_ranks(self._rank_files())
        # The names lack the world size, so only broken tensors show that later ranks are lost.
        if catalogue.problems:
            next_rank = catalogue.parallel_sizes["world"]
            catalogue.problems.insert(
                0,
                f"{self.path} has no file for rank {next_rank}, and the others do not make whole "
                "tensors. Gather the files of all ranks of one save.",
            )
        return catalogue


def _save_of(file: re.Match[str]) -> tuple[str | None, bool]:
    """Return which model a file belongs to, and whether the file holds all of that model."""
    return file["model"], file["rank"] is None
