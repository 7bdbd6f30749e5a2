"""Filling output files from lazy tensors, on threads and through bounded buffers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import NamedTuple

from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.reader import Reader, batches
from unshard.converters.reading.workers import Meter, Progress, run_queues
from unshard.converters.storage.paths import as_url, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.uploads import Upload
from unshard.converters.tensors.lazy import Box, LazyTensor
from unshard.converters.writers.new_files import NewFile, begun, writing
from unshard.converters.writers.output_files import OutputFile
from unshard.converters.writers.publish.resume import PlanDigest
from unshard.converters.writers.publish.stage import Staged


class _Task(NamedTuple):
    """Blocks that follow each other in a file, from byte `start`."""

    file: "_File"
    start: int
    blocks: list[tuple[LazyTensor, Box]]


class _File:
    """An output file. Its first task opens it and its last closes it, so a kill spoils few."""

    def __init__(self, folder: StoragePath, shard: OutputFile, fsync: bool) -> None:
        self.shard, self.path = shard, folder / shard.name
        self._begin = partial(begun, folder, shard, fsync)
        self._fd: NewFile | None = None
        self._left = shard.size - len(shard.header)
        self._lock = threading.Lock()
        self.closing = ExitStack()

    def tasks(self) -> Iterator[_Task]:
        """Yield the file's tasks. Small blocks share a task, so that they are fetched together."""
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


def keep_finished(
    stage: Staged, shards: Sequence[OutputFile], digests: PlanDigest
) -> list[OutputFile]:
    """Return the files that an earlier run finished from the same plan, and delete any others."""
    folder, receipts = stage
    found, kept = versions(folder / shard.name for shard in shards), []
    for shard in shards:
        if folder / shard.name not in found:
            continue
        if (digest := digests.of(shard)) and digest == receipts.recipe(shard.name):
            kept.append(shard)
            continue
        with writing(folder / shard.name):
            receipts.withdraw(shard.name)
            (folder / shard.name).unlink()
    return kept


def write_files(
    stage: Staged,
    shards: Sequence[OutputFile],
    digests: PlanDigest,
    sources: OpenFiles,
    *,
    workers: int | None,
    fsync: bool,
    progress: Progress | None,
) -> None:
    """Write files of tensors into a stage, and give each a receipt as soon as it is whole."""
    folder, receipts = stage
    meter = Meter(sum(tensor.nbytes for shard in shards for _, tensor in shard.tensors), progress)

    def write(reader: Reader, task: _Task) -> None:
        file, written = task.file, _write(reader, task, sources)
        if file.is_whole_after(written):
            file.closing.close()
            with writing(file.path):
                receipts.give(folder, file.shard.name, digests.of(file.shard), fsync)
        meter.add(written)

    with ExitStack() as unfinished:
        files = [_File(folder, shard, fsync) for shard in shards]
        for file in files:
            unfinished.push(file.closing)
        queues = [file.tasks() for file in files]
        run_queues(queues, write, workers, waiting=bool(as_url(folder)), files=sources)


def _write(reader: Reader, task: _Task, sources: OpenFiles) -> int:
    """Write a task's blocks, and return how many bytes of its file that settles."""
    fd, at = task.file.open(), task.start
    try:
        blocks = [tensor.crop(box) for tensor, box in task.blocks]
        with reader.expecting(blocks), writing(task.file.path):
            for data in reader.bytes_of(blocks):
                task.file.shard.put(fd.write, data, at)
                at += len(data)
        if sources.checksums:
            sources.checksums.refuse()
    except BaseException:
        if isinstance(fd, Upload):
            fd.abandon()  # Later tasks are waiting for these bytes.
        raise
    # Bytes that came early are in memory, so no more are made until they have left.
    return at - task.start if not isinstance(fd, Upload) or fd.wait_for(at) else 0
