"""Upload an object in parts. The object appears only once it is whole."""

import errno
import threading
from collections.abc import Collection
from contextlib import suppress
from math import ceil
from typing import Any

from unshard.converters.storage.url import Url, as_os_errors

PART = 8 << 20
_MOST_PARTS = 10_000  # S3's limit


def part_size(size: int) -> int:
    """Return the size of a file's parts: whole MiB, and large enough for S3's limit on parts."""
    return max(PART, ceil(size / (_MOST_PARTS << 20)) << 20)


class Upload:
    """A file that several threads write at once.

    A store takes bytes only in order, so bytes that come early wait in memory for their turn.
    """

    def __init__(self, url: Url, size: int | None) -> None:
        self._url, self._size, self._sent = url, size, 0
        self._early: dict[int, bytes] = {}
        self._turn = threading.Condition()
        self._file: Any = None
        self._over = self._whole = False

    def wait_for(self, start: int) -> bool:
        """Wait until all bytes before `start` are sent. Return False if they never will be."""
        with self._turn:
            self._turn.wait_for(lambda: self._over or self._sent >= start)
            return self._whole or not self._over

    def write(self, data: bytes | memoryview, start: int) -> None:
        """Write `data` at the offset `start`. The last bytes complete the upload."""
        with self._turn:
            if self._over or not len(data):  # The thread that abandoned the upload reports why.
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
            with self._url.changing() as (store, path):
                self._file = store.open(path, "wb", block_size=part_size(self._size or 0))
        with as_os_errors():
            self._file.write(data)
        self._sent += len(data)

    def finish(self) -> None:
        """Make the object appear, or raise `OSError` if some of its bytes were never written."""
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
        """Have the store drop an unfinished upload's parts, which it would otherwise charge for."""
        with self._turn:
            file, self._file, self._over = self._file, None, True
            self._turn.notify_all()
        if file is not None:
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True  # Otherwise its destructor would publish the partial file.


def abort_uploads(folder: Url, paths: Collection[Url]) -> None:
    """Have S3 drop the unfinished uploads in `folder` that go to one of `paths`, or below one.

    Nothing happens in another store, or without the right to list uploads.
    """
    with suppress(OSError), folder.store() as (store, path):
        if hasattr(store, "call_s3"):
            bucket, _, prefix = path.partition("/")
            found = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in found.get("Uploads", ()):
                url = folder / f"/{upload['Key']}"
                if any(map(url.is_relative_to, paths)):
                    store.abort_mpu(bucket, upload["Key"], upload["UploadId"])
