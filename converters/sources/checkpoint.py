"""What a source format has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.storage.protocol import StoragePath


class Checkpoint(ABC):
    """A folder in one format. Subclass it to teach unshard another."""

    format: ClassVar[str]
    needs_spec: ClassVar[bool] = True
    """False if the tensors are stored whole under HF's names, so that any model converts."""
    exported: ClassVar[bool] = False
    """Trainers write this format beside their shards, which are then preferred."""

    def __init__(self, path: StoragePath) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        """Whether `folder`, whose entries are `names`, is in this format."""

    @abstractmethod
    def read(self, hints: Hints) -> Catalogue:
        """Lists the tensors without reading their data."""

    def holds_weights(self) -> bool:
        """False for a save of nothing but optimizer or RNG state."""
        return True

    @property
    def lost_masters(self) -> bool:
        """Whether the files that held the fp32 weights were deleted, so that less is left."""
        return False

    def settings(self) -> Mapping[str, Any]:
        """The run's settings under megatron-core's names, as far as the files record them."""
        return {}

    def files(self) -> list[StoragePath]:
        """The shard, optimizer and RNG files, which `unshard prune` may delete."""
        return []
