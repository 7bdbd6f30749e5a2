"""The base class of checkpoint formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.storage.protocol import StoragePath


class Checkpoint(ABC):
    """A folder in one format. Subclass this to teach unshard another format.

    A format must set `format` and implement `detect` and `read`. Everything else has a default,
    and is all that the rest of unshard ever asks a format. docs/adding-an-architecture.md has an
    example.
    """

    format: ClassVar[str]
    """The name that reports show."""
    needs_spec: ClassVar[bool] = True
    """False if the tensors are stored whole under HF's names, so that any model converts."""
    exported: ClassVar[bool] = False
    """Whether trainers write this format as a copy beside their shards, which are preferred."""
    adapter: ClassVar[bool] = False
    """Whether the format holds LoRA adapters without the model that they adapt."""
    last_resort: ClassVar[bool] = False
    """Whether the format's files could be anything, and so count only if no other format is found.

    Each such file is a save of its own, and the files beside it are no part of it.
    """
    state_beside: ClassVar[Literal["nothing", "above", "around"]] = "around"
    """Where `prune` looks for optimizer and RNG state besides `files`: nowhere, in the files of the
    folder above, or in the usual files and folders around the checkpoint."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        """Return whether `folder`, whose entries are `names`, is in this format."""

    @classmethod
    def from_file(cls, file: StoragePath) -> "Checkpoint | None":
        """Return the checkpoint that naming this file picks among all that its folder holds.

        By default a file picks nothing, and stands for its folder.
        """
        return None

    def reader(self) -> "Checkpoint":
        """Return the checkpoint to read, where only its content tells two formats apart."""
        return self

    @abstractmethod
    def read(self, hints: Hints) -> Catalogue:
        """List the tensors, without reading their data."""

    def holds_weights(self) -> bool:
        """Return false for a save of nothing but optimizer or RNG state."""
        return True

    def is_pruned(self) -> bool:
        """Return whether files were deleted, so that the save gives less than it once did."""
        return False

    def settings(self) -> Mapping[str, Any]:
        """Return the run's settings under megatron-core's names, as far as the files record any."""
        return {}

    def files(self) -> list[StoragePath]:
        """Return the shard, optimizer and RNG files, which `unshard prune` may delete."""
        return []
