"""Write a running model's tensors into a folder's files, which are divided among the ranks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import zip_longest
from typing import NamedTuple

import torch

from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.maxima import refresh_maxima
from unshard.converters.live.replica_groups import Ranks
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.live.spread import cast_by_shard
from unshard.converters.live.torch_tensors import as_bytes
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Box, offset_of
from unshard.converters.writers.folder import Folder, check_shared, publishing
from unshard.converters.writers.new_files import NewFile, begun, writing
from unshard.converters.writers.publish.destination import Destination


class _Task(NamedTuple):
    """A tensor on its way to the byte `start` of a file."""

    delivery: Delivery
    file: str
    start: int


def save(
    model: LiveModel, folder: Folder, destination: Destination, writers: int, bucket_size: int
) -> None:
    """Write and publish a folder. Each file is written by one of the first `writers` ranks."""
    group, owners, sources = model.group, folder.owners(writers), model.sources
    group.require_same((folder.fingerprint, owners, bucket_size, destination.name))
    refresh_maxima(model, bucket_size)
    tasks = _in_turns(folder, owners)
    # A writer holds the blocks that it writes, those on their way, and messages in both directions.
    buckets = schedule((task.delivery for task in tasks), sources, group.rank, bucket_size // 2)
    exchange = Exchange(group, sources, model.local, model.device)
    rounding = model.hf.findings.rounding
    with publishing(folder, destination, group) as stage, ExitStack() as stack:
        files = {}
        with group.sync_errors_slow():
            for shard, owner in zip(folder.shards, owners):
                if owner == group.rank:
                    check_shared(stage)
                    files[shard.name] = stack.enter_context(begun(stage, shard, destination.fsync))
        rounding.sums.clear()
        sink = _Files(tasks, files, stage)
        with closing(exchange.rounds(buckets, sink)) as rounds:
            for _ in rounds:
                group.run_slow(sink.write)
        with group.sync_errors_slow():
            stack.close()
    rounding.pool(group.gather(dict(rounding.sums)))


def _in_turns(folder: Folder, owners: Sequence[int]) -> list[_Task]:
    """Order the tensors so that the writers take turns, and all are busy in every bucket."""
    queues: dict[int, list[_Task]] = {owner: [] for owner in owners}
    ranks = {owner: Ranks([owner]) for owner in owners}
    for shard, owner in zip(folder.shards, owners):
        for _, tensor, start in shard.placed():
            delivery = Delivery(cast_by_shard(tensor), ranks[owner])
            queues[owner].append(_Task(delivery, shard.name, start))
    return [task for turn in zip_longest(*queues.values()) for task in turn if task]


class _Files:
    """A sink that keeps a bucket on the host, to write it while the next bucket travels."""

    def __init__(
        self, tasks: Sequence[_Task], files: Mapping[str, NewFile], stage: StoragePath
    ) -> None:
        self._tasks, self._files, self._stage = tasks, files, stage
        self._unwritten: list[tuple[str, memoryview, int]] = []

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        task = self._tasks[delivery]
        start = task.start + offset_of(task.delivery.tensor, box)
        self._unwritten.append((task.file, as_bytes(block.cpu()).numpy().data, start))

    def write(self) -> None:
        """Write the blocks that have come since the last call."""
        blocks, self._unwritten = self._unwritten, []
        for name, data, start in blocks:
            with writing(self._stage / name):
                self._files[name].write(data, start)
