"""Plain matrices as lazy tensors, made from codes and a scale for each block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import ClassVar

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.quant import blockwise, kernel
from unshard.converters.quant.blockwise import grid
from unshard.converters.quant.elements import Element
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import BFLOAT16, E8M0, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece, Shape, stack
from unshard.converters.tensors.numpy_math import NumpyMath

WHOLE = 0
"""As a side of a block: the whole side of the matrix."""
BY_ROW, BY_MATRIX = (1, WHOLE), (WHOLE, WHOLE)


@dataclass(frozen=True, eq=False)
class _Values(Computed):
    """The matrix that the codes in `source` stand for."""

    scales: LazyTensor
    block: Shape
    element: Element
    overall: LazyTensor | None
    divides: bool

    roles: ClassVar[tuple[str, ...]] = "scales", "overall scale"

    @property
    def shape(self) -> Shape:
        return _plain_shape(self.source, self.element)

    @property
    def grain(self) -> Shape:
        return self.block

    @property
    def is_compiled(self) -> bool:
        return kernel.takes(BFLOAT16, self.element, self.block)

    def inputs(self, box: Box) -> list[LazyTensor]:
        codes = self.source.crop(divided(box, (1, self.shape[1] // self.source.shape[1])))
        scales = self.scales.crop(divided(box, self.block))
        return [codes, scales, self.overall] if self.overall else [codes, scales]

    def whole_inputs(self) -> list[LazyTensor]:
        return [each for each in (self.source, self.scales, self.overall) if each]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        assert isinstance(math, NumpyMath)  # Only files hold codes.
        codes = blocks[0].view(np.uint8).reshape(len(blocks[0]), -1)
        scales = math.floats(blocks[1], self.scales.dtype)
        if self.overall:
            overall = math.floats(blocks[2], self.overall.dtype)
            scales = scales / overall if self.divides else scales * overall
        return blockwise.decoded(math, codes, scales, self.block, self.element, dtype, self.name)


def decoded_matrix(
    name: str,
    element: Element,
    codes: LazyTensor,
    scales: LazyTensor,
    blocks: Iterable[Shape],
    *,
    overall: LazyTensor | None = None,
    divides: bool = False,
    dtype: DType = BFLOAT16,
) -> LazyTensor:
    """Return a matrix's plain values.

    Args:
        name: The matrix's name, for messages.
        element: The format of one code.
        codes: The matrix's rows, packed into any dtype.
        scales: One multiplier for each block. Bytes are exponents, with a bias of 127.
        blocks: The shapes of block that the config allows. The scales' shape chooses among them.
        overall: One number that multiplies every scale, or that divides them if `divides`.
        dtype: The dtype of the result.
    """
    if scales.dtype.name == "uint8":
        scales = replace(scales, dtype=E8M0)
    if len(codes.shape) < 2 or not all(codes.shape) or not scales.dtype.floating:
        raise UnshardError(
            f"its codes are {list(codes.shape)} and its scales are {scales.dtype}, which makes no "
            "quantised matrix. Check that the config is this model's."
        )
    if overall and (prod(overall.shape) != 1 or not overall.dtype.castable):
        raise UnshardError(
            f"its overall scale is {overall.dtype} {list(overall.shape)}, and must be one float. "
            "Check that the config is this model's."
        )
    scales, block = _fitted(_plain_shape(codes, element), scales, list(blocks))
    overall = overall and _repeated(overall, (1, 1))
    return _Values(name, codes, scales, block, element, overall, divides).tensor(dtype)


def _plain_shape(codes: LazyTensor, element: Element) -> Shape:
    return codes.shape[0], prod(codes.shape[1:]) * codes.dtype.size * 8 // element.bits


def _fitted(shape: Shape, scales: LazyTensor, blocks: list[Shape]) -> tuple[LazyTensor, Shape]:
    """Return the scales as a grid, and the first of the blocks that gives a grid of their shape."""
    if prod(scales.shape) == 1 and BY_MATRIX in blocks:
        return _repeated(scales, (shape[0], 1)), (1, shape[1])
    grids = _grids(shape, tuple(blocks))
    for block, wanted in grids.items():
        if scales.shape == wanted:
            return scales, block
        if len(scales.shape) != 2 and _without_ones(scales.shape) == _without_ones(wanted):
            return scales.reshaped(wanted), block
    implied = " or ".join(str(list(each)) for each in dict.fromkeys(grids.values()))
    raise UnshardError(
        f"its scales are {scales.dtype} {list(scales.shape)}, but the quantization_config implies "
        f"{implied}. Check that the config is this model's."
    )


@lru_cache(maxsize=256)
def _grids(shape: Shape, blocks: tuple[Shape, ...]) -> dict[Shape, Shape]:
    """Return the grid of scales that each block makes. A model's experts all ask the same."""
    return {block: grid(shape, block) for block in (sized(block, shape) for block in blocks)}


def sized(block: Shape, shape: Shape) -> Shape:
    """Return a block with the matrix's own length in place of `WHOLE`."""
    return tuple(side or whole for side, whole in zip(block, shape))


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _repeated(number: LazyTensor, shape: Shape) -> LazyTensor:
    """Return a tensor of this shape that has the same stored number everywhere."""
    (piece,) = number.pieces
    everywhere = Piece(tuple(map(range, shape)), piece.store, piece.offset, (0,) * len(shape))
    return LazyTensor(shape, number.dtype, (everywhere,))


def divided(box: Box, by: Shape) -> Box:
    """Return the blocks of shape `by` that a box touches."""
    return tuple(range(side.start // n, -(-side.stop // n)) for side, n in zip(box, by))


def each_matrix(make: Callable[..., LazyTensor], *tensors: LazyTensor, axes: int = 2) -> LazyTensor:
    """Apply `make` to a matrix, or to each matrix of a stack of experts.

    The first tensor is a stack if it has more than `axes` axes. Each other tensor is then a stack
    too, or a single number that all the experts share.
    """
    if len(tensors[0].shape) <= axes:
        return make(*tensors)
    count = tensors[0].shape[0]
    stacks = [_repeated(each, (count,)) if prod(each.shape) == 1 else each for each in tensors[1:]]
    if not count or any(each.shape[0] != count for each in stacks):
        raise UnshardError(
            f"it has {count} experts, and its scales are for another number. Copy the model's "
            "folder whole."
        )
    experts = zip(*(each.unstack() for each in (tensors[0], *stacks)))
    return stack([each_matrix(make, *expert, axes=axes) for expert in experts])
