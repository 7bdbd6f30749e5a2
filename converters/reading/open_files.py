"""What the threads of one piece of work share: open source files, and a few large buffers."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import LifoQueue
from typing import TypeVar

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.reading.checksums import Checksums
from unshard.converters.storage.inputs import reason
from unshard.converters.storage.paths import as_url
from unshard.converters.storage.ranges import Handle, fill, is_slow
from unshard.converters.tensors.numpy_math import Array

T = TypeVar("T")
MATRIX_ROOM = 40 << 20
"""Enough bytes for the gate and up matrices of a large expert."""
_ROOMS = 3
_MOST = 128  # Well within `ulimit -n 256`.


class OpenFiles:
    """The source files that are open, and what is known about their storage."""

    def __init__(self, checksums: Checksums | None = None) -> None:
        self.checksums = checksums
        """If there are any, readers count in them all that they read."""
        self._open: dict[str, Handle] = {}
        """The file that was used longest ago comes first."""
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._timing = threading.Lock()
        self._folders: set[str] = set()
        self._devices: set[int | None] = set()
        self.slow: bool | None = None
        """Whether some file is on storage that makes each read wait. Unknown before a read."""
        self._rooms: LifoQueue[Array | None] = LifoQueue()
        for _ in range(_ROOMS):
            self._rooms.put(None)

    def is_slow(self, path: str) -> bool:
        """Tell whether reads have to wait, timing the device of `path` if it is a new one."""
        if not self.slow and (folder := path.rpartition("/")[0]) not in self._folders:
            # Other threads wait, or their turns at the interpreter would be timed too.
            with self._timing:
                self._with_file(path, self._time_device)
                self._folders.add(folder)
        return bool(self.slow)

    def _time_device(self, fd: Handle) -> None:
        device = os.fstat(fd).st_dev if isinstance(fd, int) else None
        if device not in self._devices:
            self.slow = self.slow or is_slow(fd)
        self._devices.add(device)

    @contextmanager
    def matrix_room(self) -> Iterator[Array]:
        """Lend one of a few large buffers, whose memory thus does not grow with the threads."""
        room = self._rooms.get()
        try:
            room = np.empty(MATRIX_ROOM, np.uint8) if room is None else room
            yield room
        finally:
            self._rooms.put(room)

    def read_into(self, path: str, start: int, out: Array) -> None:
        """Fill a contiguous array from byte `start` of a file."""
        self.scatter(path, start, [out.reshape(-1).view(np.uint8).data])

    def scatter(self, path: str, start: int, views: Sequence[memoryview]) -> None:
        """Fill views of one length, in order, from one stretch of a file."""
        if not self._with_file(path, fill, views, start):
            raise UnshardError(f"{path}: it was truncated while being read. Run again.")

    def close(self) -> None:
        """Close every file."""
        while self._open:
            _close(self._open.popitem()[1])

    def _with_file(self, path: str, use: Callable[..., T], *args: object) -> T:
        fd = self._take(path)
        try:
            return use(fd, *args)
        except OSError as error:
            raise UnshardError(f"{path}: cannot be read ({reason(error)}).") from None
        finally:
            self._give_back(path)

    def _take(self, path: str) -> Handle:
        with self._lock:
            self._users[path] += 1
            if (fd := self._open.pop(path, None)) is not None:
                self._open[path] = fd
                return fd
        try:  # Outside the lock, since opening may be slow.
            new = as_url(path) or os.open(path, os.O_RDONLY)
        except OSError as error:
            self._give_back(path)
            raise UnshardError(f"{path}: cannot be opened ({reason(error)}).") from None
        with self._lock:
            fd = self._open.setdefault(path, new)
            spare = None if fd == new else new
            if spare is None and len(self._open) > _MOST:
                idle = next((other for other in self._open if not self._users[other]), None)
                spare = self._open.pop(idle) if idle else None
        _close(spare)
        return fd

    def _give_back(self, path: str) -> None:
        with self._lock:
            self._users[path] -= 1


def _close(fd: Handle | None) -> None:
    if isinstance(fd, int):
        os.close(fd)
