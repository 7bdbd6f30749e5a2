"""Writing an object in parts. It appears only once it is whole."""

import errno
import threading
from contextlib import suppress
from typing import Any

from unshard.converters.storage.url import Url, as_os_errors

PART = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000.


class Upload:
    """A store takes bytes in order, so those that come early wait in memory for their turn."""

    def __init__(self, url: Url, size: int | None) -> None:
        self._url, self._size, self._sent = url, size, 0
        self._early: dict[int, bytes] = {}
        self._turn = threading.Condition()
        self._file: Any = None
        self._over = self._whole = False

    def wait_for(self, start: int) -> bool:
        """Until all bytes before `start` are written. False if they never will be."""
        with self._turn:
            self._turn.wait_for(lambda: self._over or self._sent >= start)
            return self._whole or not self._over

    def write(self, data: bytes | memoryview, start: int) -> None:
        with self._turn:
            if self._over or not len(data):  # Whoever abandoned it reports why.
                return
            if start < self._sent:
                raise OSError(errno.ESPIPE, "its upload is past these bytes")
            if start > self._sent:
                self._early[start] = bytes(data)
                return
            try:
                self._send(data)
                while self._sent in self._early:
                    self._send(self._early.pop(self._sent))
                if self._sent == self._size:
                    self.finish()  # Frees the last part's memory.
            except BaseException:
                self.abandon()
                raise
            self._turn.notify_all()

    def _send(self, data: bytes | memoryview) -> None:
        if self._file is None:
            part = max(PART, (self._size or 0) // _MOST_PARTS >> 20 << 20)
            with self._url.changing() as (store, path):
                self._file = store.open(path, "wb", block_size=part)
        with as_os_errors():
            self._file.write(data)
        self._sent += len(data)

    def finish(self) -> None:
        with self._turn:
            if self._whole:
                return
            if self._over or self._early or self._size not in (None, self._sent):
                raise OSError(errno.ESPIPE, "some of its bytes are missing")
            if self._file is None:
                self._url.write_bytes(b"")
            else:
                with self._url.changing():
                    self._file.close()
            self._file, self._over, self._whole = None, True, True

    def abandon(self) -> None:
        """Has the store drop the parts, which it would otherwise keep and charge for."""
        with self._turn:
            file, self._file, self._over = self._file, None, True
            self._turn.notify_all()
        if file is not None:
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True  # Or its destructor would send what is left.
