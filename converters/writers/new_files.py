"""Creating and filling files, on a disk or in an object store."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import opened, read_at, reason
from unshard.converters.storage.paths import as_url, on_disk
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.uploads import PART, Upload
from unshard.converters.writers.output_files import OutputFile

NewFile = int | Upload


@contextmanager
def writing(path: StoragePath | str) -> Iterator[None]:
    """Turns the system's refusal to write into ours."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        what = "the bucket's name and your" if as_url(path) else "the disk and its"
        way_out = "Free some space, or write elsewhere." if full else f"Check {what} rights."
        raise UnshardError(f"{path}: cannot be written ({reason(error)}). {way_out}") from None


@contextmanager
def created(path: StoragePath, fsync: bool, size: int | None = None) -> Iterator[NewFile]:
    """A new file, in which each byte is to be written once."""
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
        if size and (reserve := getattr(ctypes.CDLL(None), "fallocate64", None)):
            reserve(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        yield fd
        if fsync:
            with writing(path):
                os.fsync(fd)
    finally:
        # Network file systems report a failed write only here.
        with writing(path):
            os.close(fd)


@contextmanager
def begun(folder: StoragePath, shard: OutputFile, fsync: bool) -> Iterator[NewFile]:
    """A shard's new file, which has its header."""
    with created(folder / shard.name, fsync, shard.size) as fd:
        with writing(folder / shard.name):
            write_at(fd, shard.header, 0)
        yield fd


def write_at(fd: NewFile, data: bytes | memoryview, start: int) -> None:
    if isinstance(fd, Upload):
        fd.write(data, start)
        return
    view = memoryview(data)
    while view:
        done = os.pwrite(fd, view, start)
        view, start = view[done:], start + done


def copy_file(source: StoragePath, to: StoragePath, fsync: bool) -> None:
    with created(to, fsync, size_of(source)) as new:
        start = 0
        for data in _parts(source):
            with writing(to):
                write_at(new, data, start)
            start += len(data)


def size_of(path: StoragePath) -> int:
    with opened(path) as (_, size):
        return size


def _parts(path: StoragePath) -> Iterator[bytes]:
    with opened(path) as (fd, size):
        for start in range(0, size, PART):
            yield read_at(fd, start, min(PART, size - start))
