"""The source files that are held open, for all threads together."""

import os
import threading
from collections import Counter

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.files.disk import reason
from unshard.converters.files.numpy_math import Array
from unshard.converters.storage.places import as_url
from unshard.converters.storage.ranges import Handle, fill, is_slow

_MOST = 128  # Well within `ulimit -n 256`.


class OpenFiles:
    def __init__(self) -> None:
        self._open: dict[str, Handle] = {}
        """The one that was used longest ago comes first."""
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._slow_folders: dict[str, bool] = {}
        self.slow = False
        """Some file has proved to be on storage that makes each read wait."""

    def is_slow(self, path: str) -> bool:
        if (folder := path.rpartition("/")[0]) not in self._slow_folders:
            fd = self._take(path)
            try:
                self._slow_folders[folder] = is_slow(fd)
            except OSError as error:
                raise UnshardError(f"{path}: cannot be read ({reason(error)}).") from None
            finally:
                self._give_back(path)
            self.slow |= self._slow_folders[folder]
        return self.slow

    def read_into(self, path: str, start: int, out: Array) -> None:
        fd = self._take(path)
        try:
            whole = fill(fd, out.reshape(-1).view(np.uint8).data, start)
        except OSError as error:
            raise UnshardError(f"{path}: cannot be read ({reason(error)}).") from None
        finally:
            self._give_back(path)
        if not whole:
            raise UnshardError(f"{path}: it was truncated while being read. Run again.")

    def close(self) -> None:
        while self._open:
            _close(self._open.popitem()[1])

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
