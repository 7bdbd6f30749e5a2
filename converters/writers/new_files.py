"""Create and fill files, on a disk or in an object store."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from unshard.arch import UnshardError
from unshard.converters.storage.hf_files import SideFile
from unshard.converters.storage.inputs import opened, read_at, reason
from unshard.converters.storage.paths import as_url, on_disk
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.uploads import PART, Upload
from unshard.converters.writers.output_files import OutputFile

_LIBC = ctypes.CDLL(None)
_WRITE_BACK_BYTES = 128 << 20  # Smaller batches keep the disk from writing at its full speed.
_SYNC_FILE_RANGE_WRITE = 2


class DiskFile:
    """A new local file that several threads write at once.

    If the file is to be synced, the disk is told to start on the bytes as they come. The disk then
    works during the conversion, and little is left for the final `fsync` to wait for.
    """

    def __init__(self, fd: int, fsync: bool) -> None:
        self._fd, self._fsync, self._unsent = fd, fsync, 0

    def write(self, data: bytes | memoryview, start: int) -> None:
        """Write `data` at the offset `start`."""
        view = memoryview(data)
        self._unsent += view.nbytes  # A count that is lost in a race only delays the disk.
        while view:
            done = os.pwrite(self._fd, view, start)
            view, start = view[done:], start + done
        if self._fsync and self._unsent >= _WRITE_BACK_BYTES:
            self._unsent = 0
            whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
            _hint("sync_file_range", self._fd, *whole_file, _SYNC_FILE_RANGE_WRITE)


NewFile = DiskFile | Upload


def _hint(function: str, *args: object) -> None:
    """Make a Linux system call that only saves time, so that its absence or failure is harmless."""
    if call := getattr(_LIBC, function, None):
        call(*args)


@contextmanager
def writing(path: StoragePath | str) -> Iterator[None]:
    """Turn an `OSError` inside the block into a refusal that names `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        what = "the bucket's name and your" if as_url(path) else "the disk and its"
        way_out = "Free some space, or write elsewhere." if full else f"Check {what} rights."
        raise UnshardError(f"{path}: cannot be written ({reason(error)}). {way_out}") from None


@contextmanager
def created(path: StoragePath, fsync: bool, size: int | None = None) -> Iterator[NewFile]:
    """Yield a new file, in which each byte is to be written once. It is whole after the block."""
    if url := as_url(path):
        upload = Upload(url, size)
        try:
            yield upload
            with writing(path):
                upload.finish()
        finally:
            upload.abandon()
        return
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(on_disk(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        # Writing into reserved space is faster. Where that fails, the writes will say why.
        # os.posix_fallocate would not do: where it is unsupported, it writes every block.
        if size:
            _hint("fallocate64", fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        yield DiskFile(fd, fsync)
        if fsync:
            with writing(path):
                os.fsync(fd)
    finally:
        # Network file systems report a failed write only here.
        with writing(path):
            os.close(fd)


@contextmanager
def begun(folder: StoragePath, shard: OutputFile, fsync: bool) -> Iterator[NewFile]:
    """Yield an output file that has its header, and is ready for its tensors."""
    with created(folder / shard.name, fsync, shard.size) as file:
        with writing(folder / shard.name):
            file.write(shard.header, 0)
        yield file


def copy_file(source: SideFile, to: StoragePath, fsync: bool) -> None:
    """Copy a file's contents to a new file. Either may be in an object store."""
    with created(to, fsync, size_of(source)) as new:
        start = 0
        for data in _parts(source):
            with writing(to):
                new.write(data, start)
            start += len(data)


def size_of(path: SideFile) -> int:
    """Return an input file's size, or refuse a file that cannot be read."""
    if isinstance(path, bytes):
        return len(path)
    with opened(path) as (_, size):
        return size


def _parts(path: SideFile) -> Iterator[bytes]:
    if isinstance(path, bytes):
        yield path
        return
    with opened(path) as (fd, size):
        for start in range(0, size, PART):
            yield read_at(fd, start, min(PART, size - start))
