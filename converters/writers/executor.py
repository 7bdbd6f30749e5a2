"""The file executor: filling files from a plan, on threads, through bounded buffers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import NamedTuple

from unshard.converters.reading.reader import Reader, batches
from unshard.converters.reading.workers import Meter, Progress, run_queues
from unshard.converters.storage.paths import as_url, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.uploads import Upload
from unshard.converters.tensors.lazy import Box, LazyTensor
from unshard.converters.writers.new_files import NewFile, begun, writing
from unshard.converters.writers.output_files import OutputFile
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.resume import PlanDigest
from unshard.converters.writers.publish.stage import Staged


class _Task(NamedTuple):
    """Blocks that follow each other in a file, from byte `start`."""

    file: "_File"
    start: int
    blocks: list[tuple[LazyTensor, Box]]


class _File:
    """Opened by the first of its tasks and closed by the last, so that a kill spares most files."""

    def __init__(self, folder: StoragePath, shard: OutputFile, fsync: bool) -> None:
        self.shard, self.path = shard, folder / shard.name
        self._begin = partial(begun, folder, shard, fsync)
        self._fd: NewFile | None = None
        self._left = shard.size - len(shard.header)
        self._lock = threading.Lock()
        self.closing = ExitStack()

    def tasks(self) -> Iterator[_Task]:
        """Small blocks go together, to spare the threads' lock and to be fetched together."""
        start = len(self.shard.header)
        for blocks in batches(tensor for _, tensor in self.shard.tensors):
            yield _Task(self, start, blocks)
            start += sum(prod(map(len, box)) * tensor.dtype.size for tensor, box in blocks)

    def open(self) -> NewFile:
        with self._lock:
            if self._fd is None:
                self._fd = self.closing.enter_context(self._begin())
            return self._fd

    def is_whole_after(self, written: int) -> bool:
        with self._lock:
            self._left -= written
            return not self._left


def write_missing(
    stage: Staged,
    shards: Sequence[OutputFile],
    digests: PlanDigest,
    destination: Destination,
    workers: int | None,
    progress: Progress | None,
) -> int:
    """Writes the shards, but for those that the stage has already. Returns how many it had."""
    folder, receipts = stage
    # A run that is to be resumed may well be stopped by its machine's end.
    fsync = destination.fsync or destination.resume
    found = versions(folder / shard.name for shard in shards) if destination.resume else {}
    missing = []
    for shard in shards:
        if folder / shard.name in found:
            if (recipe := digests.of(shard)) and recipe == receipts.recipe(shard.name):
                continue
            with writing(folder / shard.name):
                receipts.withdraw(shard.name)
                (folder / shard.name).unlink()
        missing.append(shard)

    def finished(shard: OutputFile) -> None:
        receipts.give(folder, shard.name, digests.of(shard), fsync)

    write_files(folder, missing, workers=workers, fsync=fsync, progress=progress, finished=finished)
    return len(shards) - len(missing)


def write_files(
    folder: StoragePath,
    shards: Sequence[OutputFile],
    *,
    workers: int | None,
    fsync: bool,
    progress: Progress | None,
    finished: Callable[[OutputFile], None] = lambda shard: None,
) -> None:
    meter = Meter(sum(tensor.nbytes for shard in shards for _, tensor in shard.tensors), progress)

    def write(reader: Reader, task: _Task) -> None:
        written = _write(reader, task)
        if task.file.is_whole_after(written):
            task.file.closing.close()
            with writing(task.file.path):
                finished(task.file.shard)
        meter.add(written)

    with ExitStack() as unfinished:
        files = [_File(folder, shard, fsync) for shard in shards]
        for file in files:
            unfinished.push(file.closing)
        run_queues([file.tasks() for file in files], write, workers, waiting=bool(as_url(folder)))


def _write(reader: Reader, task: _Task) -> int:
    fd, at = task.file.open(), task.start
    try:
        blocks = [tensor.crop(box) for tensor, box in task.blocks]
        with reader.expecting(blocks), writing(task.file.path):
            for data in reader.in_turn(blocks):
                fd.write(data, at)
                at += len(data)
    except BaseException:
        if isinstance(fd, Upload):
            fd.abandon()  # Later tasks are waiting for these bytes.
        raise
    # Bytes that came early are in memory, so no more are made until they have left.
    return at - task.start if not isinstance(fd, Upload) or fd.wait_for(at) else 0
