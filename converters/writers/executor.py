"""The file executor: filling safetensors files from a plan, on threads, through bounded buffers."""

import ctypes
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.files.disk import reason
from unshard.converters.files.reader import BLOCK, Reader, boxes
from unshard.converters.files.workers import Meter, Progress, run_queues
from unshard.converters.storage.places import as_url
from unshard.converters.storage.uploads import Upload
from unshard.converters.tensors.lazy import Box, LazyTensor, offset_of
from unshard.converters.writers.shards import Shard

NewFile = int | Upload
_BATCH = 256
_FILES_AT_ONCE = 64


class _Task(NamedTuple):
    """Blocks that follow each other in a file, from byte `start`."""

    path: Path
    fd: NewFile
    start: int
    blocks: list[tuple[LazyTensor, Box]]


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turns the system's refusal to write into ours."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = (
            "Free some space, or write elsewhere." if full else "Check the disk and its rights."
        )
        raise UnshardError(f"{path}: cannot be written ({reason(error)}). {way_out}") from None


@contextmanager
def created(path: Path, fsync: bool, size: int | None = None) -> Iterator[NewFile]:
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
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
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
def begun(folder: Path, shard: Shard, fsync: bool) -> Iterator[NewFile]:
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


def write_shards(
    folder: Path,
    shards: Sequence[Shard],
    *,
    workers: int | None,
    fsync: bool,
    progress: Progress | None,
) -> None:
    meter = Meter(sum(tensor.nbytes for shard in shards for _, tensor in shard.tensors), progress)

    def write(reader: Reader, task: _Task) -> None:
        at = task.start
        blocks = [tensor.crop(box) for tensor, box in task.blocks]
        with reader.expecting(blocks), writing(task.path):
            for block in blocks:
                data = reader.block(block).reshape(-1).view(np.uint8)
                write_at(task.fd, data.data, at)
                at += len(data)
        meter.add(at - task.start)

    for first in range(0, len(shards), _FILES_AT_ONCE):
        with ExitStack() as files:
            queues = [
                _tasks(folder / shard.name, files.enter_context(begun(folder, shard, fsync)), shard)
                for shard in shards[first : first + _FILES_AT_ONCE]
            ]
            run_queues(queues, write, workers)


def _tasks(path: Path, fd: NewFile, shard: Shard) -> Iterator[_Task]:
    """Small blocks go together, to spare the threads' lock."""
    task = _Task(path, fd, len(shard.header), [])
    for _, tensor, start in shard.placed():
        for box in boxes(tensor):
            at = start + offset_of(tensor, box)
            if at - task.start >= 4 * BLOCK or len(task.blocks) >= _BATCH:
                yield task
                task = _Task(path, fd, at, [])
            task.blocks.append((tensor, box))
    yield task
