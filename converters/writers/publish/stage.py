"""Where a folder's files wait until all of them are written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.storage.paths import is_there
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.resume import Receipts

finish_regardless: ContextVar[Callable[[], bool]] = ContextVar("finish_regardless")
"""Called once the new model is in place. It returns whether signals are ignored from then on."""


class Staged(NamedTuple):
    """What all members of a team know of a stage."""

    folder: StoragePath
    receipts: Receipts


class Stage(ABC):
    def __init__(self, destination: Destination, root: StoragePath) -> None:
        self._destination, self._target, self._root = destination, destination.real, root
        self._old, self._journal = root / "old", root / "journal.json"
        self.folder = root / "new"
        self.weights = self.folder
        """Where the files that were announced to `prepare` go. All others go to `folder`."""
        self._committed = False
        self.receipts = Receipts(root / "done")

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keeps other runs out."""

    @abstractmethod
    def was_switching(self) -> bool:
        """Whether files that a run has moved out of the destination are waiting here."""

    @abstractmethod
    def clear(self, names: Collection[str] = ()) -> None:
        """Takes back an unfinished switch, and deletes all that was staged.

        If the destination is to be resumed, those of `names` that were finished stay.
        """

    @abstractmethod
    def prepare(self, size: int, names: Collection[str]) -> None:
        """Makes sure that the destination may be written, and that `size` bytes fit."""

    @abstractmethod
    def commit(self) -> None:
        """Puts the files in the destination, so that it loads as it did or as the new whole."""

    def _finished(self, folder: StoragePath, names: Collection[str]) -> set[str]:
        return self.receipts.intact(folder, names) if self._destination.resume else set()

    def _holds_model(self) -> bool:
        return any(is_there(self._target / name) for name in self._destination.switches)

    def _free_name(self, name: str) -> str:
        """For a file of the destination's own that has to make way."""
        names = (f"{name}.{number}.orig" if number else f"{name}.orig" for number in count())
        return next(free for free in names if not is_there(self._target / free))

    def _busy(self, advice: str = "") -> UnshardError:
        return UnshardError(
            f"another run is writing {self._destination.path}. Wait for it, or choose another "
            f"folder.{advice}"
        )
