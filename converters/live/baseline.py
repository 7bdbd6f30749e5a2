"""Remember a running model's exported bits on the hosts, and find the elements that changed since.

The model is cut into blocks, and each block has one owner among the ranks that hold its shard. The
owner keeps the block as the stream would give it, after any merge, cast or quantising.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from unshard.converters.gc_pause import gc_paused
from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.maxima import refresh_maxima
from unshard.converters.live.replica_groups import Ranks, ReplicaGroups
from unshard.converters.live.schedule import Delivery, boxes_of, schedule
from unshard.converters.live.spread import alone, cast_by_shard
from unshard.converters.live.stream import in_stream_order
from unshard.converters.live.torch_tensors import as_bytes
from unshard.converters.tensors.computed import Computed, stored_pieces
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, row_major, slices

Array = NDArray[Any]
_AT_ONCE = 1 << 18
"""How many elements are compared in one step, so that the result stays in the CPU's cache."""


class Block(NamedTuple):
    """A part of an exported tensor that one rank watches."""

    values: LazyTensor
    box: Box
    """Where the block lies in the exported tensor."""
    owner: int


@dataclass(frozen=True)
class Watched:
    """An exported tensor, and the numbers of its blocks in the order of their first elements."""

    name: str
    shape: Shape
    dtype: DType
    blocks: range
    interleaved: bool
    """Whether the positions of its blocks mix, as those of column shards do."""

    @property
    def index_dtype(self) -> DType:
        return DTYPES["int64" if prod(self.shape) > 1 << 31 else "int32"]


class Baseline:
    """This rank's blocks of the model as they were last committed."""

    def __init__(self, model: LiveModel, bucket_size: int) -> None:
        plan, rank = model.plan, model.group.rank
        self.layout, self._bucket_size = plan.layout, bucket_size
        # If copies may come to differ, the stream will use the first ones.
        may_differ = model.hf.findings.allow_mismatch or plan.has_statistics
        self._sources = plan.replica_groups.first_copies() if may_differ else plan.replica_groups
        self.tensors, self.blocks = _divide(model, self._sources, bucket_size // 2)
        joint = {
            number: block
            for number, block in enumerate(self.blocks)
            if not self._sources.holders(block.values.pieces[0])
        }
        self._held = [n for n, b in enumerate(self.blocks) if b.owner == rank and n not in joint]
        self._joint = list(joint)
        owners = [Ranks([owner]) for owner in range(model.group.size)]
        deliveries = (Delivery(block.values, owners[block.owner]) for block in joint.values())
        self._buckets = schedule(deliveries, self._sources, rank, bucket_size // 2) if joint else []
        self._bits: dict[int, Array] = {}
        self._pending: dict[int, tuple[Array, Array]] = {}
        """For each own block, the positions and values that were reported since the last commit."""
        self._visit(model, self._remember)

    def compare(self, model: LiveModel) -> tuple[list[int], torch.Tensor]:
        """Return how many elements of each block changed, and the changes in this rank's blocks.

        Those are bytes: for each block in turn, positions in the exported tensor and then values.
        """
        found: dict[int, tuple[Array, Array]] = {}
        self._visit(model, partial(self._compare, found))
        self._pending = found
        counts, parts = np.zeros(len(self.blocks), np.int64), [np.empty(0, np.uint8)]
        for tensor in self.tensors:
            for number in filter(found.__contains__, tensor.blocks):
                positions, values = found[number]
                counts[number] = len(positions)
                flat = _flat_positions(positions, self.blocks[number].box, tensor.shape)
                parts += flat.astype(tensor.index_dtype.name).view(np.uint8), values.view(np.uint8)
        return model.group.maxima(counts).tolist(), torch.from_numpy(np.concatenate(parts))

    def commit(self) -> None:
        """Take the values that `compare` last reported as the new baseline."""
        for number, (positions, values) in self._pending.items():
            self._bits[number][positions] = values
        self._pending = {}

    def _remember(self, number: int, bits: Array) -> None:
        self._bits[number] = bits.copy()

    def _compare(self, found: dict[int, tuple[Array, Array]], number: int, bits: Array) -> None:
        old = self._bits[number]
        positions = np.concatenate(
            [
                np.flatnonzero(old[at : at + _AT_ONCE] != bits[at : at + _AT_ONCE]) + at
                for at in range(0, len(bits), _AT_ONCE)
            ]
        )
        # A send that was not committed may have arrived in part. If such a value has gone back to
        # the baseline's since, the receiver still needs to be told.
        if number in self._pending:
            positions = np.union1d(positions, self._pending[number][0])
        if len(positions):
            found[number] = positions, bits[positions]

    def _visit(self, model: LiveModel, visit: Callable[[int, Array], None]) -> None:
        """Call `visit` with the number and the present bits of each of this rank's blocks."""
        refresh_maxima(model, self._bucket_size)
        exchange = Exchange(model.group, self._sources, model.local, model.device)

        def on_host(number: int, block: torch.Tensor) -> None:
            visit(number, as_bytes(block).cpu().numpy().view(self.blocks[number].values.dtype.bits))

        with model.group.sync_errors():
            for number in self._held:
                values = self.blocks[number].values
                on_host(number, exchange.values(values.pieces[0], values.dtype))
            exchange.math.catch_up()
        if self._joint:
            exchange.run(self._buckets, _Blocks(on_host, self._joint))


@dataclass
class _Blocks:
    """A sink for the blocks whose inputs had to travel to their owner."""

    visit: Callable[[int, torch.Tensor], None]
    numbers: Sequence[int]

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        self.visit(self.numbers[delivery], block)


@gc_paused()
def _divide(
    model: LiveModel, sources: ReplicaGroups, size: int
) -> tuple[list[Watched], list[Block]]:
    """Cut the model into blocks, and give each to the holder that has the least so far."""
    tensors, blocks, loads = [], list[Block](), Counter[int]()
    for name, tensor in in_stream_order(model.plan).items():
        own = []
        for part, place in _by_shard(cast_by_shard(tensor), sources):
            for box in boxes_of(part, size):
                values = part.crop(box)
                owner = min(_candidates(values, sources), key=loads.__getitem__)
                loads[owner] += values.nbytes
                own.append(Block(values, _within(place, box), owner))
        own.sort(key=lambda block: [side[0] for side in block.box])
        interleaved = any(
            [side[-1] for side in a.box] > [side[0] for side in b.box] for a, b in pairwise(own)
        )
        numbers = range(len(blocks), len(blocks) + len(own))
        tensors.append(Watched(name, tensor.shape, tensor.dtype, numbers, interleaved))
        blocks += own
    return tensors, blocks


def _candidates(block: LazyTensor, sources: ReplicaGroups) -> Sequence[int]:
    """Return the ranks that hold a block's inputs, or else its first input, or else any rank."""
    first = next(stored_pieces(block), None)
    holders = sources.holders(block.pieces[0]) or (first and sources.holders(first))
    return holders.ordered if holders else [0]


def _by_shard(tensor: LazyTensor, sources: ReplicaGroups) -> Iterator[tuple[LazyTensor, Box]]:
    """Yield a tensor's pieces with their boxes. A merged matrix is cut as its base weight is.

    The holder of each shard of that weight can then merge it, and only the adapter has to travel.
    """
    for piece in tensor.pieces:
        part, store = alone(piece, tensor), piece.store
        if (
            isinstance(store, Computed)
            and store.exact
            and piece.shape == store.source.shape
            and piece.strides == row_major(piece.shape)
            and not sources.holders(piece)
        ):
            yield from ((part.crop(p.box), _within(piece.box, p.box)) for p in store.source.pieces)
        elif store:  # Zeros that the plan made up never change.
            yield part, piece.box


def _within(outer: Box, inner: Box) -> Box:
    """Return the place of the box `inner` of a part that itself lies at `outer`."""
    return tuple(side[cut] for side, cut in zip(outer, slices(inner)))


def _flat_positions(positions: Array, box: Box, shape: Shape) -> Array:
    """Turn flat positions within a box into flat positions within the whole tensor."""
    strides = row_major(shape)
    start = sum(side.start * stride for side, stride in zip(box, strides))
    if tuple(map(len, box[1:])) == shape[1:] and all(side.step == 1 for side in box):
        return positions + start
    indexes = np.unravel_index(positions, tuple(map(len, box)))
    steps = (side.step * stride for side, stride in zip(box, strides))
    return np.asarray(start + sum(index * step for index, step in zip(indexes, steps)))
