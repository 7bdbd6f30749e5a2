"""Stream a running model's tensors to some or all of the ranks."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.converters.live.exchange import Exchange, Sink
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.maxima import refresh_maxima
from unshard.converters.live.plan import Plan
from unshard.converters.live.replica_groups import Ranks, ReplicaGroups
from unshard.converters.live.schedule import Bucket, Delivery, schedule
from unshard.converters.live.spread import cast_by_shard, experts_in_turns
from unshard.converters.live.torch_group import Meeting, TorchGroup
from unshard.converters.live.torch_tensors import torch_dtype
from unshard.converters.tensors.lazy import Box, LazyTensor, Tensors, slices

T = TypeVar("T")


def stream(
    model: LiveModel, to: tuple[int, ...], bucket_size: int, device: torch.device | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model's tensors on the ranks `to`. Every rank must iterate to the end."""
    model.group.require_same((to, bucket_size))
    refresh_maxima(model, bucket_size)
    plan, sources = model.plan, model.sources
    if (key := (to, bucket_size, model.copies_differ)) not in plan.schedules:
        plan.schedules[key] = stream_schedule(plan, sources, to, model.group.rank, bucket_size)
    tensors = in_stream_order(plan)
    exchange = Exchange(model.group, sources, model.local, model.device)
    sink = WholeTensors(list(tensors.values()), device or model.device)
    names = list(tensors)

    def arrived() -> Iterator[tuple[str, torch.Tensor]]:
        while sink.whole:
            yield names[sink.whole[0][0]], sink.whole.popleft()[1]

    return drain(exchange, plan.schedules[key], sink, arrived)


def in_stream_order(plan: Plan) -> Tensors:
    """Return the model's tensors in the order in which they are streamed."""
    if "order" not in plan.schedules:
        plan.schedules["order"] = experts_in_turns(plan.hf.tensors, plan.replica_groups)
    return cast(Tensors, plan.schedules["order"])


def stream_schedule(
    plan: Plan, sources: ReplicaGroups, to: tuple[int, ...], rank: int, bucket_size: int
) -> list[Bucket]:
    """Return one rank's buckets for the stream."""
    ranks = Ranks(to)
    deliveries = (Delivery(cast_by_shard(t), ranks) for t in in_stream_order(plan).values())
    # A rank holds what it hands over, what is on its way, and the messages that bring that.
    # The fourth share is for arithmetic, and for what the allocator keeps of freed tensors.
    return schedule(deliveries, sources, rank, bucket_size // 2)


def receivers(ranks: int | Sequence[int] | None, group: TorchGroup) -> tuple[int, ...]:
    """Return the numbers within a group of the given global ranks; by default, of all ranks."""
    members = {rank: number for number, rank in enumerate(group.global_ranks)}
    chosen = members if ranks is None else [ranks] if isinstance(ranks, int) else list(ranks)
    if not chosen or not all(rank in members for rank in chosen):
        which = f"below {group.size}" if group.process_group is None else "of the group"
        raise UnshardError(f"ranks is {ranks}; give one or more global ranks {which}.")
    return tuple(sorted({members[rank] for rank in chosen}))


class WholeTensors:
    """A sink that gives each delivery memory of its own, and queues it once it is whole."""

    def __init__(self, tensors: Sequence[LazyTensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self._open: dict[int, torch.Tensor] = {}
        self.whole: deque[tuple[int, torch.Tensor]] = deque()

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        # A large tensor gets its memory late, when the one before it has been handed over.
        whole = tuple(map(len, box)) == self._tensors[delivery].shape
        return self._part(delivery, box) if whole or delivery in self._open else None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        place = self._part(delivery, box)
        if place.data_ptr() != block.data_ptr():
            place.copy_(block)
        if all(side.stop == size for side, size in zip(box, self._tensors[delivery].shape)):
            self.whole.append((delivery, self._open.pop(delivery)))

    def _part(self, delivery: int, box: Box) -> torch.Tensor:
        if delivery not in self._open:
            tensor = self._tensors[delivery]
            dtype = torch_dtype(tensor.dtype)
            self._open[delivery] = torch.empty(tensor.shape, dtype=dtype, device=self._device)
        return self._open[delivery][slices(box)]


def drain(
    exchange: Exchange,
    buckets: list[Bucket],
    sink: Sink,
    arrived: Callable[[], Iterator[T]],
    finished: Callable[[], None] = lambda: None,
) -> Generator[T, None, None]:
    """Move the buckets, and after each yield what `arrived` finds in the sink.

    If the reader leaves early, the other ranks raise instead of waiting for this one. If every
    rank's reader asks for all its items, `finished` is called on all ranks.
    """
    group = exchange.group

    def generate() -> Iterator[T | None]:
        with _awaited(group):
            yield None
        with closing(exchange.rounds(buckets, sink)) as rounds:
            for _ in takewhile(bool, rounds):
                with _awaited(group):
                    yield from arrived()
        # The ranks meet before the last item, since a reader that has it may never ask again.
        with _awaited(group):
            rest = deque(arrived())
            while len(rest) > 1:
                yield rest.popleft()
        with group.sync_errors(Meeting.END_OF_STREAM):
            pass
        finished()
        if rest:
            yield rest.pop()

    generator = generate()
    next(generator)  # A generator that has not started would not notice being dropped.
    return cast(Generator[T, None, None], generator)


@contextmanager
def _awaited(group: TorchGroup) -> Iterator[None]:
    """Tell the ranks that wait at the next meeting if the reader leaves during this block."""
    reports = TorchGroup.reports
    try:
        yield
    except BaseException:
        # After a later call nobody waits, and a message would be taken for part of that call.
        if reports == TorchGroup.reports and dist.is_initialized() and not sys.is_finalizing():
            group.report("it stopped reading the weights before their end.")
        raise
