"""The stage: a hidden folder in which an output's files wait until all of them are written."""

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

NEW, OLD, DONE, JOURNAL = "new", "old", "done", "journal.json"
"""A stage's entries: the new files, the replaced files, the receipts, and the switch's steps."""

finish_regardless: ContextVar[Callable[[], bool]] = ContextVar("finish_regardless")
"""The command line sets this to a function that makes it ignore signals, and returns True."""


def ignore_signals() -> bool:
    """Ask the command line to run to its end now that the new model is in place.

    Return whether it will. A Python caller keeps its own signal handling.
    """
    return finish_regardless.get(lambda: False)()


class Staged(NamedTuple):
    """The part of a stage that every rank needs in order to write its files."""

    folder: StoragePath
    receipts: Receipts


class Stage(ABC):
    """The steps of publishing a folder, which disks and object stores take in their own ways.

    The switch is the last of them, in which the new files take the old files' place.
    """

    def __init__(self, destination: Destination, root: StoragePath) -> None:
        self._destination, self._target, self._root = destination, destination.real, root
        self._committed = False
        self.folder = root / NEW
        """Where the caller writes the new files."""
        self.receipts = Receipts(root / DONE)

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep other runs out of the destination during the block."""

    @abstractmethod
    def was_switching(self) -> bool:
        """Return whether an earlier run may have stopped in the middle of its switch."""

    @abstractmethod
    def clear(self, names: Collection[str] = ()) -> None:
        """Undo an unfinished switch, and delete what was staged. A committed model stays.

        If the destination is to be resumed, the finished files among `names` stay too.
        """

    @abstractmethod
    def prepare(self, size: int) -> None:
        """Refuse a destination that may not be written, or that has no room for `size` bytes."""

    @abstractmethod
    def commit(self) -> None:
        """Switch to the new files. The destination never loads as a mixture of old and new."""

    def _finished(
        self, folder: StoragePath, receipts: Receipts, names: Collection[str]
    ) -> set[str]:
        """Return the files among `names` that a resumed run can keep."""
        return receipts.intact(folder, names) if self._destination.resume else set()

    def _free_name(self, name: str) -> str:
        """Return an unused `.orig` name for a file of the user's that has to make way."""
        names = (f"{name}.{number}.orig" if number else f"{name}.orig" for number in count())
        return next(free for free in names if not is_there(self._target / free))

    def _busy(self, advice: str = "") -> UnshardError:
        return UnshardError(
            f"another run is writing {self._destination.path}. Wait for it, or choose another "
            f"folder.{advice}"
        )
