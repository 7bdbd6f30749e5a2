"""Who sends which piece to whom, in buckets of bounded size. A schedule holds no tensors.

A piece that one rank lacks is sent to it. One that several lack is broadcast, which costs its
sender the same however many there are, and connects no pairs of ranks.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.converters.gc_pause import gc_paused
from unshard.converters.live.replica_groups import Ranks, ReplicaGroups
from unshard.converters.tensors.computed import Computed, blocks_of, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece

ALIGNMENT = 16
EVERYONE = -1
_SMALL = 256 << 10
"""Pieces under this size share a message with others that go the same way."""


class Delivery(NamedTuple):
    tensor: LazyTensor
    to: Ranks


class Item(NamedTuple):
    """A block that a receiver assembles."""

    tensor: LazyTensor
    sums: list[tuple[Piece, list[int]]]
    """Its pieces that no rank can compute alone, each with the items that are its inputs."""


class Step(NamedTuple):
    """The bucket's item `item` is a block of the delivery numbered `delivery`."""

    delivery: int
    box: Box
    item: int


class Move(NamedTuple):
    """A piece that goes into the bucket's item `item`, or into none on this rank."""

    item: int | None
    piece: Piece
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.piece.shape) * self.dtype.size


@dataclass
class Message:
    """Pieces that travel as one run of bytes, each with the byte that it starts at."""

    sender: int
    receiver: int
    moves: list[tuple[Move, int]] = field(default_factory=list)
    nbytes: int = 0

    def add(self, move: Move) -> None:
        start = self.nbytes + -self.nbytes % ALIGNMENT
        self.moves.append((move, start))
        self.nbytes = start + move.nbytes


@dataclass
class Bucket:
    """One round of messages, as this rank sees it. All ranks list theirs in the same order."""

    items: list[Item] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    own: list[Move] = field(default_factory=list)
    messages: dict[Hashable, Message] = field(default_factory=dict)


@gc_paused()
def schedule(
    deliveries: Iterable[Delivery], replica_groups: ReplicaGroups, rank: int, bucket_size: int
) -> list[Bucket]:
    """Every rank gets the same number of buckets, and matching messages in each."""
    router = _Router(replica_groups, rank)
    loads: Counter[Hashable] = Counter()
    for number, (tensor, to) in enumerate(deliveries):
        for box in _boxes(tensor, bucket_size):
            block = tensor.crop(box)
            load = router.load(block, to)
            if loads and any(loads[who] + size > bucket_size for who, size in load.items()):
                router.begin_bucket()
                loads.clear()
            loads.update(load)
            if (item := router.route(block, to)) is not None:
                router.buckets[-1].steps.append(Step(number, box, item))
    return router.buckets


def _boxes(tensor: LazyTensor, bucket_size: int) -> Iterable[Box]:
    # Arithmetic needs several fp32 copies of its block.
    computed = any(isinstance(piece.store, Computed) for piece in tensor.pieces)
    elements = max([bucket_size // (32 if computed else tensor.dtype.size), *tensor.shape[-1:]])
    return blocks_of(tensor, elements) if tensor.nbytes else [()]


class _Router:
    def __init__(self, replica_groups: ReplicaGroups, rank: int) -> None:
        self._holders, self._rank = replica_groups, rank
        self.buckets = [Bucket()]
        self._senders: list[int] = []

    def begin_bucket(self) -> None:
        self.buckets.append(Bucket())
        self._senders = []

    def load(self, block: LazyTensor, to: Ranks) -> Counter[Hashable]:
        """Bytes for the receivers, for the ranks that send, and for all that broadcasts reach."""
        load: Counter[Hashable] = Counter({to: block.nbytes})
        for piece, held in self._pieces(block):
            size = prod(piece.shape) * block.dtype.size
            if held:
                load[EVERYONE if _receiver(held, to) == EVERYONE else (held,)] += size
            elif isinstance(piece.store, Computed):
                for each in piece.store.inputs(window(piece)[0]):
                    load += self.load(each, to)
        return load

    def _pieces(self, block: LazyTensor) -> Iterator[tuple[Piece, Ranks]]:
        return ((piece, self._holders(piece)) for piece in block.pieces)

    def route(self, block: LazyTensor, to: Ranks) -> int | None:
        """The number of the block's item, on a rank that receives it."""
        bucket, number, item = self.buckets[-1], None, Item(block, [])
        if self._rank in to:
            number = len(bucket.items)
            bucket.items.append(item)
        for piece, held in self._pieces(block):
            if not held and isinstance(piece.store, Computed):
                inputs = [self.route(each, to) for each in piece.store.inputs(window(piece)[0])]
                item.sums.append((piece, [each for each in inputs if each is not None]))
            else:
                self._move(Move(number, piece, block.dtype), held, to)
        return number

    def _move(self, move: Move, held: Ranks, to: Ranks) -> None:
        bucket, receiver = self.buckets[-1], _receiver(held, to) if held else None
        if move.item is not None and receiver not in (EVERYONE, self._rank):
            bucket.own.append(move)
        if receiver is None:
            return
        sender = self._sender(held, receiver)
        if receiver == EVERYONE or self._rank in (sender, receiver):
            key = (sender, receiver) if move.nbytes < _SMALL else object()
            bucket.messages.setdefault(key, Message(sender, receiver)).add(move)

    def _sender(self, held: Ranks, receiver: int) -> int:
        """Broadcasts come from few ranks in a bucket, and from others in the next."""
        if receiver != EVERYONE:
            return held.ordered[receiver % len(held)]
        sender = next((rank for rank in self._senders if rank in held), None)
        if sender is None:
            sender = held.ordered[len(self.buckets) % len(held)]
            self._senders.append(sender)
        return sender


@lru_cache(maxsize=4096)
def _receiver(held: Ranks, to: Ranks) -> int | None:
    lacking = to.members - held.members
    return EVERYONE if len(lacking) > 1 else min(lacking, default=None)
