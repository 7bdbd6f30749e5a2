"""The file executor: filling safetensors files from a plan, on threads, through bounded buffers."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.files.disk import reason
from unshard.converters.files.reader import BLOCK
from unshard.converters.plan.plan import Output
from unshard.converters.tensors import Blob, Box, is_row_major, row_major
from unshard.converters.values import Values, boxes
from unshard.converters.workers import Meter, Progress, run_queues
from unshard.converters.writers.shards import Shard

_RUN = 32 << 20
_BATCH = 256
_FILES_AT_ONCE = 64
_NO_KERNEL_COPY = errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM


class _Run(NamedTuple):
    """Bytes that are the same in the source and the output."""

    to: int
    size: int
    path: str
    start: int


class _Block(NamedTuple):
    to: int
    size: int
    output: Output
    box: Box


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
def created(path: Path, fsync: bool) -> Iterator[int]:
    """A descriptor of a new file."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield fd
        if fsync:
            with writing(path):
                os.fsync(fd)
    finally:
        # Network file systems report a failed write only here.
        with writing(path):
            os.close(fd)


def write_at(fd: int, data: bytes | memoryview, start: int) -> None:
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
    meter = Meter(sum(output.nbytes for shard in shards for output in shard.outputs), progress)
    copier = _Copier()

    def write(values: Values, task: tuple[Path, int, list[_Run | _Block]]) -> None:
        path, fd, steps = task
        with writing(path):
            for step in steps:
                if isinstance(step, _Run):
                    copier.copy(values, step, fd)
                else:
                    block = values.bits(step.output, step.box)
                    write_at(fd, block.reshape(-1).view(np.uint8).data, step.to)
        meter.add(sum(step.size for step in steps))

    for first in range(0, len(shards), _FILES_AT_ONCE):
        with ExitStack() as files:
            queues = []
            for shard in shards[first : first + _FILES_AT_ONCE]:
                path = folder / shard.name
                fd = files.enter_context(created(path, fsync))
                with writing(path):
                    write_at(fd, shard.header, 0)
                queues.append(_batches(path, fd, shard))
            run_queues(queues, write, workers)


def _batches(path: Path, fd: int, shard: Shard) -> Iterator[tuple[Path, int, list[_Run | _Block]]]:
    """Small steps go together, to spare the threads' lock."""
    batch: list[_Run | _Block] = []
    size = 0
    for output, start in shard.placed():
        for step in _steps(output, start):
            batch.append(step)
            size += step.size
            if size >= 4 * BLOCK or len(batch) >= _BATCH:
                yield path, fd, batch
                batch, size = [], 0
    yield path, fd, batch


def _steps(output: Output, start: int) -> Iterator[_Run | _Block]:
    strides, size = row_major(output.shape), output.dtype.size

    verbatim = not output.computed and output.dtype == output.tensor.dtype
    if verbatim and all(
        isinstance(piece.store, Blob)
        and is_row_major(piece.shape, piece.strides)
        and is_row_major(piece.shape, tuple(s.step * n for s, n in zip(piece.box, strides)))
        for piece in output.tensor.pieces
    ):
        for piece in output.tensor.pieces:
            assert isinstance(piece.store, Blob)
            to, source = start + output.offset(piece.box), piece.store.start + piece.offset * size
            length = prod(piece.shape) * size
            for done in range(0, length, _RUN):
                yield _Run(to + done, min(_RUN, length - done), piece.store.path, source + done)
    else:
        for box in boxes(output):
            yield _Block(start + output.offset(box), prod(map(len, box)) * size, output, box)


class _Copier:
    """Copies inside the kernel, until that proves impossible between these file systems."""

    def __init__(self) -> None:
        self._in_kernel = hasattr(os, "copy_file_range")

    def copy(self, values: Values, run: _Run, fd: int) -> None:
        to, size, path, start = run
        while size:
            done = 0
            if self._in_kernel:
                try:
                    done = os.copy_file_range(values.fd(path), fd, size, start, to)
                except OSError as error:
                    if error.errno not in _NO_KERNEL_COPY:
                        raise
                    self._in_kernel = False
            if not done:
                done = min(size, BLOCK)
                buffer = values.buffer("block", (done,), np.dtype(np.uint8))
                values.read_into(buffer, path, start)
                write_at(fd, buffer.data, to)
            to, size, start = to + done, size - done, start + done
