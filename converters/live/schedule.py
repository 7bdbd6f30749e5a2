"""Decide who sends which piece to whom, in buckets of bounded size. A schedule holds no tensors.

A piece that one rank lacks is sent to that rank. A piece that several ranks lack is broadcast,
which costs its sender the same however many they are, and connects no pairs of ranks.

A piece that is cast or quantised is computed by a rank that holds its inputs, and travels in its
final form. Buckets are grouped into windows, and at the start of a window every rank computes all
that it will send during the window. So the ranks compute at the same time, not one after another.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.converters.gc_pause import gc_paused
from unshard.converters.live.replica_groups import Ranks, ReplicaGroups
from unshard.converters.tensors.computed import Cast, Computed, blocks_of, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece

ALIGNMENT = 16
EVERYONE = -1
_SMALL = 256 << 10
"""Pieces under this size share a message with others that go the same way."""


class Delivery(NamedTuple):
    """A tensor, and the ranks that are to get it."""

    tensor: LazyTensor
    to: Ranks


class Item(NamedTuple):
    """A block that a receiver assembles."""

    tensor: LazyTensor
    joint: list[tuple[Piece, list[int]]]
    """The pieces whose inputs no single rank holds, each with the items that are its inputs."""


class Step(NamedTuple):
    """The bucket's item `item` is the block `box` of the delivery numbered `delivery`."""

    delivery: int
    box: Box
    item: int


class Move(NamedTuple):
    """A piece that goes into the bucket's item `item`, or into no item on this rank."""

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
    """The moves that need no message."""
    messages: dict[Hashable, Message] = field(default_factory=dict)
    begins_window: bool = False
    ahead: list[Move] = field(default_factory=list)
    """If the bucket begins a window of several, the pieces that this rank computes for them."""


@gc_paused()
def schedule(
    deliveries: Iterable[Delivery], replica_groups: ReplicaGroups, rank: int, bucket_size: int
) -> list[Bucket]:
    """Return this rank's buckets. Every rank gets equally many, with matching messages in each.

    Besides its buckets, a rank keeps up to half of `bucket_size` of pieces that it computed ahead.
    """
    router = _Router(replica_groups, rank, bucket_size // 2)
    loads: Counter[Hashable] = Counter()
    for number, (tensor, to) in enumerate(deliveries):
        for box in boxes_of(tensor, bucket_size):
            block = router.located(tensor.crop(box))
            load = block.load(to)
            if loads and any(loads[who] + size > bucket_size for who, size in load.items()):
                router.end_bucket()
                router.buckets.append(Bucket())
                loads.clear()
            loads.update(load)
            if (item := router.route(block, to)) is not None:
                router.buckets[-1].steps.append(Step(number, box, item))
    router.end_bucket()
    router.end_window()
    return router.buckets


def boxes_of(tensor: LazyTensor, bucket_size: int) -> Iterable[Box]:
    """Cut a tensor into blocks that fit into a bucket, together with what computing them takes."""
    kinds = {type(piece.store) for piece in tensor.pieces if isinstance(piece.store, Computed)}
    # A cast keeps its input and its result. Other arithmetic needs several fp32 copies.
    cost = 32 if kinds - {Cast} else 16 if kinds else tensor.dtype.size
    elements = max([bucket_size // cost, *tensor.shape[-1:]])
    return blocks_of(tensor, elements) if tensor.nbytes else [()]


class _Located(NamedTuple):
    """A block, with the holders of each piece and the inputs of each piece that has no holder."""

    tensor: LazyTensor
    pieces: list[tuple[Piece, Ranks, list["_Located"]]]

    def load(self, to: Ranks) -> Counter[Hashable]:
        """Count bytes for the receivers, for the senders, and for all that broadcasts reach."""
        load: Counter[Hashable] = Counter({to: self.tensor.nbytes})
        for piece, held, inputs in self.pieces:
            if held:
                who = EVERYONE if _receiver(piece, held, to) == EVERYONE else (held,)
                load[who] += prod(piece.shape) * self.tensor.dtype.size
            for each in inputs:
                load += each.load(to)
        return load


class _Router:
    """Fills one rank's buckets. It sees every rank's moves, so all ranks decide alike."""

    def __init__(self, replica_groups: ReplicaGroups, rank: int, most_ahead: int) -> None:
        self._replica_groups, self._rank, self._most_ahead = replica_groups, rank, most_ahead
        self.buckets = [Bucket()]
        self._senders: list[int] = []
        """The ranks that broadcast plain pieces in this bucket."""
        self._computed: Counter[int] = Counter()
        """The bytes that each rank computes for others, from the start."""
        self._in_bucket: Counter[int] = Counter()
        self._in_window: Counter[int] = Counter()
        self._own: list[Move] = []
        """The pieces that this rank computes for this bucket."""
        self._window: list[tuple[Bucket, list[Move]]] = []

    def located(self, block: LazyTensor) -> _Located:
        pieces = []
        for piece in block.pieces:
            held, inputs = self._replica_groups.holders(piece), []
            if not held and isinstance(piece.store, Computed):
                inputs = [self.located(each) for each in piece.store.inputs(window(piece)[0])]
            pieces.append((piece, held, inputs))
        return _Located(block, pieces)

    def route(self, block: _Located, to: Ranks) -> int | None:
        """Add a block's moves to the bucket. On a receiver, return the number of its item."""
        bucket, number, item = self.buckets[-1], None, Item(block.tensor, [])
        if self._rank in to:
            number = len(bucket.items)
            bucket.items.append(item)
        for piece, held, inputs in block.pieces:
            if inputs:
                numbers = [self.route(each, to) for each in inputs]
                item.joint.append((piece, [each for each in numbers if each is not None]))
            else:
                self._move(Move(number, piece, block.tensor.dtype), held, to)
        return number

    def end_bucket(self) -> None:
        """Add the last bucket to the window, or begin a new window if the old one is full."""
        if any(self._in_window[r] + n > self._most_ahead for r, n in self._in_bucket.items()):
            self.end_window()
        self._window.append((self.buckets[-1], self._own))
        self._in_window.update(self._in_bucket)
        if max(self._in_window.values(), default=0) > self._most_ahead or not self._in_window:
            self.end_window()
        self._senders, self._in_bucket, self._own = [], Counter(), []

    def end_window(self) -> None:
        if self._window:
            self._window[0][0].begins_window = True
        if len(self._window) > 1:
            self._window[0][0].ahead = [move for _, moves in self._window for move in moves]
        self._window, self._in_window = [], Counter()

    def _move(self, move: Move, held: Ranks, to: Ranks) -> None:
        bucket, receiver = self.buckets[-1], _receiver(move.piece, held, to) if held else None
        if move.item is not None and receiver not in (EVERYONE, self._rank):
            bucket.own.append(move)
        if receiver is None:
            return
        if isinstance(move.piece.store, Computed):
            sender = self._computer(move, held)
        else:
            sender = self._sender(held, receiver)
        if receiver == EVERYONE or self._rank in (sender, receiver):
            key = (sender, receiver) if move.nbytes < _SMALL else object()
            bucket.messages.setdefault(key, Message(sender, receiver)).add(move)

    def _computer(self, move: Move, held: Ranks) -> int:
        """Give a piece to the holder that has computed the least."""
        rank = min(held.ordered, key=self._computed.__getitem__)
        self._computed[rank] += move.nbytes
        self._in_bucket[rank] += move.nbytes
        if rank == self._rank:
            self._own.append(move)
        return rank

    def _sender(self, held: Ranks, receiver: int) -> int:
        """Choose a holder. Broadcasts come from few ranks in a bucket, and from others later."""
        if receiver != EVERYONE:
            return held.ordered[receiver % len(held)]
        sender = next((rank for rank in self._senders if rank in held), None)
        if sender is None:
            sender = held.ordered[len(self.buckets) % len(held)]
            self._senders.append(sender)
        return sender


def _receiver(piece: Piece, held: Ranks, to: Ranks) -> int | None:
    """Return the rank that a piece is sent to, `EVERYONE`, or `None` if it need not travel."""
    # A cast costs less than its message would. Any other arithmetic is done by only one holder.
    costly = isinstance(piece.store, Computed) and not isinstance(piece.store, Cast)
    if costly and len(to) > 1:
        return EVERYONE
    return _lacking(held, to)


@lru_cache(maxsize=4096)
def _lacking(held: Ranks, to: Ranks) -> int | None:
    lacking = to.members - held.members
    return EVERYONE if len(lacking) > 1 else min(lacking, default=None)
