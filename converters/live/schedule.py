"""Who sends which piece to whom, in buckets of bounded size. A schedule holds no tensors."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.converters.collector import no_collection
from unshard.converters.plan.plan import Output
from unshard.converters.tensors import Box, Held, LazyTensor, Piece

Ranks = tuple[int, ...]
ALIGNMENT = 16
_SMALL = 256 << 10
"""Pieces under this size share a message with others that go the same way."""


class Delivery(NamedTuple):
    output: Output
    to: Ranks


class Step(NamedTuple):
    """One block of the delivery numbered `delivery`; `items` are its values, then its operands."""

    delivery: int
    box: Box
    items: tuple[int, ...]


class Move(NamedTuple):
    """A piece of the bucket's item `item`, which its holder has as tensor `number`."""

    item: int
    piece: Piece
    number: int
    nbytes: int


@dataclass
class Message:
    """Pieces that travel as one run of bytes, each with the byte that it starts at."""

    peers: list[int]
    moves: list[tuple[Move, int]] = field(default_factory=list)
    nbytes: int = 0

    def add(self, move: Move) -> None:
        start = self.nbytes + -self.nbytes % ALIGNMENT
        self.moves.append((move, start))
        self.nbytes = start + move.nbytes


@dataclass
class Bucket:
    """One round of messages, as this rank sees it. Both ends list theirs in the same order."""

    items: list[LazyTensor] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    own: list[Move] = field(default_factory=list)
    sends: dict[Hashable, Message] = field(default_factory=dict)
    receives: dict[Hashable, Message] = field(default_factory=dict)


@no_collection()
def schedule(
    deliveries: Iterable[Delivery],
    holders: Callable[[Piece], Mapping[int, int]],
    rank: int,
    bucket_size: int,
) -> list[Bucket]:
    """Every rank gets the same number of buckets, and matching sends and receives in each."""
    buckets = [Bucket()]
    loads: Counter[int | Ranks] = Counter()
    for number, (output, to) in enumerate(deliveries):
        for box, items in _steps(output, bucket_size):
            load = _load(items, output, to)
            if loads and any(loads[who] + size > bucket_size for who, size in load.items()):
                buckets.append(Bucket())
                loads.clear()
            loads += load
            bucket = buckets[-1]
            first = len(bucket.items)
            for item in items:
                _route(bucket, item, to, holders, rank)
            if rank in to:
                bucket.steps.append(Step(number, box, tuple(range(first, len(bucket.items)))))
    return buckets


def _steps(output: Output, bucket_size: int) -> Iterator[tuple[Box, list[LazyTensor]]]:
    # Arithmetic needs two fp32 copies of its block, and a cast needs a second one.
    size = output.tensor.dtype.size
    cost = 32 if output.computed else size if output.dtype == output.tensor.dtype else 16
    elements = max([bucket_size // cost, *output.shape[-1:]])
    for box in output.boxes(elements) if output.nbytes else [()]:
        operands = (item for update in output.updates_of(box) for item in update.operands)
        yield box, [output.tensor.crop(box), *operands]


def _load(items: list[LazyTensor], output: Output, to: Ranks) -> Counter[int | Ranks]:
    """Bytes for the receivers, and for each seat that sends."""
    load: Counter[int | Ranks] = Counter({to: prod(items[0].shape) * output.dtype.size})
    load[to] = max(load[to], sum(item.nbytes for item in items))
    for item in items:
        for piece in item.pieces:
            if isinstance(piece.store, Held):
                load[piece.store.seat] += prod(piece.shape) * item.dtype.size
    return load


def _route(
    bucket: Bucket,
    item: LazyTensor,
    to: Ranks,
    holders: Callable[[Piece], Mapping[int, int]],
    rank: int,
) -> None:
    for piece in item.pieces:
        held, size = holders(piece), prod(piece.shape) * item.dtype.size
        move = Move(len(bucket.items), piece, held.get(rank, -1), size)
        way = tuple(held), to
        senders = _senders(*way) if held else {}
        key = way if size < _SMALL else object()
        if rank in senders:
            bucket.receives.setdefault(key, Message([senders[rank]])).add(move)
        elif rank in to:
            bucket.own.append(move)
        if rank in held and (served := [r for r, sender in senders.items() if sender == rank]):
            bucket.sends.setdefault(key, Message(served)).add(move)
    if rank in to:
        bucket.items.append(item)


@lru_cache(maxsize=1024)
def _senders(holders: Ranks, to: Ranks) -> dict[int, int]:
    """The holders take turns to serve the receivers that lack a piece."""
    lacking = sorted(set(to) - set(holders))
    return {rank: holders[turn % len(holders)] for turn, rank in enumerate(lacking, to[0])}
