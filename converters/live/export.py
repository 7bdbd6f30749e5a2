"""A running model's HF tensors: as a stream, or as files."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import zip_longest
from typing import cast

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel, Prepared
from unshard.converters.live.modules import torch_dtype
from unshard.converters.live.replica_groups import Ranks
from unshard.converters.live.schedule import Bucket, Delivery, schedule
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Box, offset_of, slices
from unshard.converters.writers.folder import Folder, check_shared, publishing
from unshard.converters.writers.new_files import NewFile, begun, writing
from unshard.converters.writers.output_files import Named
from unshard.converters.writers.publish.destination import Destination


def stream(
    model: LiveModel, to: tuple[int, ...], bucket_size: int, device: torch.device | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective: every rank must run the iterator to its end, whether it receives or not."""
    model.agree_on((to, bucket_size))
    buckets = stream_schedule(model.prepared, to, model.group.rank, bucket_size)
    exchange = Exchange(model.group, model.prepared.replica_groups, model.local, model.device)
    weights = _drained(
        exchange, buckets, _Tensors(list(model.hf.tensors.items()), device or model.device)
    )
    next(weights)  # A generator that has not started would not notice being dropped.
    return cast(Iterator[tuple[str, torch.Tensor]], weights)


def stream_schedule(
    prepared: Prepared, to: tuple[int, ...], rank: int, bucket_size: int
) -> list[Bucket]:
    if (key := (to, bucket_size)) not in prepared.schedules:
        ranks = Ranks(to)
        deliveries = (Delivery(tensor, ranks) for tensor in prepared.hf.tensors.values())
        # A rank holds what it hands over, what is on its way, and the messages that bring that.
        # A fourth share is for what its allocator keeps of tensors that were freed.
        prepared.schedules[key] = schedule(
            deliveries, prepared.replica_groups, rank, bucket_size // 2
        )
    return prepared.schedules[key]


def _drained(
    exchange: Exchange, buckets: list[Bucket], sink: "_Tensors"
) -> Iterator[tuple[str, torch.Tensor] | None]:
    with _awaited(exchange.group, True):
        yield None
    with closing(exchange.rounds(buckets, sink)) as rounds:
        for more in rounds:
            with _awaited(exchange.group, more):
                while sink.whole:
                    yield sink.whole.popleft()


@contextmanager
def _awaited(group: TorchGroup, more: bool) -> Iterator[None]:
    """If the reader leaves here, tells the ranks that wait for it at the next bucket."""
    rounds = group.rounds
    try:
        yield
    except BaseException:
        # After a later call nobody waits, and a message would be taken for part of another.
        if more and rounds == group.rounds and dist.is_initialized() and not sys.is_finalizing():
            group.report("it stopped reading the weights before their end.")
        raise


class _Tensors:
    """Each output in memory of its own, which is handed over once it is whole."""

    def __init__(self, tensors: Sequence[Named], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self._open: dict[int, torch.Tensor] = {}
        self.whole: deque[tuple[str, torch.Tensor]] = deque()

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        """A large tensor gets its memory late, when the one before it has been handed over."""
        whole = tuple(map(len, box)) == self._tensors[delivery][1].shape
        return self._part(delivery, box) if whole or delivery in self._open else None

    def _part(self, delivery: int, box: Box) -> torch.Tensor:
        if delivery not in self._open:
            _, tensor = self._tensors[delivery]
            dtype = torch_dtype(tensor.dtype)
            self._open[delivery] = torch.empty(tensor.shape, dtype=dtype, device=self._device)
        return self._open[delivery][slices(box)]

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        place, (name, tensor) = self._part(delivery, box), self._tensors[delivery]
        if place.data_ptr() != block.data_ptr():
            place.copy_(block)
        if all(side.stop == size for side, size in zip(box, tensor.shape)):
            self.whole.append((name, self._open.pop(delivery)))


def save(
    model: LiveModel, folder: Folder, destination: Destination, writers: int, bucket_size: int
) -> None:
    """Collective. Each file is written by one of the first `writers` ranks, a block at a time."""
    group, owners, replica_groups = (
        model.group,
        folder.owners(writers),
        model.prepared.replica_groups,
    )
    model.agree_on((folder.fingerprint, owners, bucket_size, destination.name))
    queues: dict[int, list[tuple[Delivery, str, int]]] = {owner: [] for owner in owners}
    ranks = {owner: Ranks([owner]) for owner in owners}
    for shard, owner in zip(folder.shards, owners):
        queues[owner] += (
            (Delivery(t, ranks[owner]), shard.name, at) for _, t, at in shard.placed()
        )
    # In turns, so that all writers are busy in every bucket.
    work = [entry for turn in zip_longest(*queues.values()) for entry in turn if entry]
    # A writer holds its blocks, the messages that bring them, and its messages to other writers.
    buckets = schedule(
        (entry[0] for entry in work), replica_groups, group.rank, bucket_size * 2 // 3
    )
    exchange = Exchange(group, replica_groups, model.local, model.device)
    with publishing(folder, destination, group) as stage, ExitStack() as files:
        fds = {}
        with group.sync_errors():
            for shard, owner in zip(folder.shards, owners):
                if owner == group.rank:
                    check_shared(stage)
                    fds[shard.name] = files.enter_context(begun(stage, shard, destination.fsync))
        model.hf.findings.rounding.sums.clear()
        exchange.run(buckets, _Files(work, fds, stage))
        with group.sync_errors_slow():
            files.close()
    model.hf.findings.rounding.pool(group.gather(dict(model.hf.findings.rounding.sums)))


class _Files:
    def __init__(
        self,
        work: Sequence[tuple[Delivery, str, int]],
        fds: Mapping[str, NewFile],
        stage: StoragePath,
    ) -> None:
        self._work, self._fds, self._stage = work, fds, stage

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        (tensor, _), name, start = self._work[delivery]
        data = block.cpu().reshape(-1).view(torch.uint8).numpy()
        with writing(self._stage / name):
            self._fds[name].write(data.data, start + offset_of(tensor, box))


def receivers(ranks: int | Sequence[int] | None, size: int) -> tuple[int, ...]:
    chosen = range(size) if ranks is None else [ranks] if isinstance(ranks, int) else list(ranks)
    if not chosen or not all(rank in range(size) for rank in chosen):
        raise UnshardError(f"ranks is {ranks}; give one or more global ranks below {size}.")
    return tuple(sorted(set(chosen)))
