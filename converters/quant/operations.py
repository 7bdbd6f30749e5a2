"""What all schemes share: a matrix is cut into blocks, and each block has one scale."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import isfinite, prod
from typing import ClassVar

from unshard.arch import UnshardError
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Shape, overlay, stack

SMALLEST_SCALE = 2.0**-126
"""Below fp32's normal numbers a scale has too few digits to bring a block into range."""


@dataclass(frozen=True, eq=False)
class Decoded(Computed):
    """A matrix, from the codes in `source` and their scales."""

    scales: LazyTensor
    block: Shape

    per_element: ClassVar[int] = 1
    """How many codes one element of `source` holds."""
    roles: ClassVar[tuple[str, ...]] = ("scales",)

    @property
    def shape(self) -> Shape:
        return self.source.shape[0], prod(self.source.shape[1:]) * self.per_element

    @property
    def grain(self) -> Shape:
        return self.block

    def inputs(self, box: Box) -> list[LazyTensor]:
        codes = self.source.crop(divided(box, (1, self.shape[1] // self.source.shape[1])))
        return [codes, self.scales.crop(divided(box, self.block))]


@dataclass(frozen=True, eq=False)
class Encoded(Computed):
    """The codes of the matrix `source`, or their scales."""

    block: Shape

    @property
    def span(self) -> Shape:
        """The rows and columns of `source` that one element stands for."""
        return self.block

    @property
    def shape(self) -> Shape:
        return grid(self.source.shape, self.span)

    @property
    def grain(self) -> Shape:
        return grid(self.block, self.span)

    @property
    def density(self) -> int:
        return prod(self.span)

    def inputs(self, box: Box) -> list[LazyTensor]:
        sides = zip(box, self.span, self.source.shape)
        return [self.source.crop([range(s.start * n, min(s.stop * n, end)) for s, n, end in sides])]

    def tensor(self, dtype: DType) -> LazyTensor:
        """In pieces that end where ranks' shards do, so that each rank can encode its own."""
        whole = super().tensor(dtype)
        sides = []
        for axis, (block, span, end) in enumerate(zip(self.block, self.span, self.shape)):
            inner = {edge // span for edge in _shard_edges(self.source, axis) if not edge % block}
            sides.append([range(*ends) for ends in pairwise(sorted({0, *inner, end}))])
        corners = ((box, tuple(side.start for side in box)) for box in product(*sides))
        return overlay([whole.crop(box).at(corner, whole.shape) for box, corner in corners])

    def require_finite(self, peaks: Block) -> None:
        if not isfinite(float(peaks.max())):
            raise UnshardError(
                f"{self.name} holds NaN or inf, which would spoil its whole block, so it cannot "
                "be quantised. Use an earlier save, or leave out --quantize."
            )


def _shard_edges(tensor: LazyTensor, axis: int) -> Iterator[int]:
    for box, store, offset, _ in tensor.pieces:
        if isinstance(store, Held):
            yield box[axis].start
        elif isinstance(store, Computed) and store.source.shape == tensor.shape and not offset:
            yield from _shard_edges(store.source, axis)


def grid(shape: Sequence[int], block: Shape) -> Shape:
    """How many blocks a matrix has along each axis. The last ones may be short."""
    return tuple(-(-size // step) for size, step in zip(shape, block))


def divided(box: Box, by: Shape) -> Box:
    return tuple(range(side.start // n, -(-side.stop // n)) for side, n in zip(box, by))


def each_matrix(make: Callable[..., LazyTensor], *tensors: LazyTensor, axes: int = 2) -> LazyTensor:
    """`make` takes one matrix of each tensor. More than `axes` axes mean a stack of experts."""
    if len(tensors[0].shape) == axes:
        return make(*tensors)
    layers = zip(*(tensor.unstack() for tensor in tensors))
    return stack([each_matrix(make, *layer, axes=axes) for layer in layers])


def power_of_two(math: Math, scales: Block) -> Block:
    """Each positive fp32 value, rounded up to one."""
    return ((scales.view(math.xp.int32) + 0x7FFFFF) & 0x7F800000).view(math.xp.float32)


def exponents(math: Math, powers: Block) -> Block:
    """Powers of two as bytes, with a bias of 127."""
    return math.xp.asarray(powers.view(math.xp.int32) >> 23, dtype=math.xp.uint8)


def squared(math: Math, values: Block) -> float:
    flat = values.reshape(-1)
    return float(math.xp.dot(flat, flat))
