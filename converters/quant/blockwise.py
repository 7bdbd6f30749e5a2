"""Arithmetic on a matrix that is cut into blocks, each of which has one scale.

The functions run on numpy arrays and on torch tensors. For bfloat16 in numpy they call the compiled
kernel, if it is installed. All three give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unshard.converters.quant import kernel
from unshard.converters.quant.elements import Element
from unshard.converters.tensors.computed import Block, Math
from unshard.converters.tensors.dtypes import E8M0, DType
from unshard.converters.tensors.lazy import Shape
from unshard.converters.tensors.numpy_math import Array, NumpyMath

SMALLEST_SCALE = 2.0**-126
"""The smallest normal number of fp32. A smaller scale has too few digits, and no reciprocal."""
_MISFIT_UNITS, _MOST_UNITS = 1024, 255


class Encoding(NamedTuple):
    """A matrix's codes as bytes, with the squared error of rounding and the squared norm."""

    codes: Block
    error: Block
    norm: Block


class ScaleRule(NamedTuple):
    """How a block's scale follows from the block's largest magnitude."""

    divisor: float
    smallest: float
    largest: float
    dtype: DType
    """The scale is rounded to the nearest value of this dtype, or up to a power of two for E8M0."""


@dataclass(frozen=True)
class Blocks:
    """The values of a matrix, or of a part of one that starts at the corner of a block."""

    math: Math
    data: Block
    dtype: DType
    block: Shape
    """The rows and columns of one block. The last blocks of the matrix may be short."""

    def peaks(self) -> Block:
        """Return each block's largest magnitude, in fp32."""
        if math := self._compiled():
            return kernel.peaks(math, self.data, self.block)
        xp, bits = self.math.xp, 8 * self.dtype.size
        # Without their sign, the bits of floats are in the order of their sizes.
        sizes = self.data.view(getattr(xp, f"int{bits}")) & (1 << bits - 1) - 1
        largest = _by_block(self.math, xp.amax, sizes, self.block)
        return self.math.floats(largest.view(self.data.dtype), self.dtype)

    def scales(self, peaks: Block, rule: ScaleRule, factor: Block | None) -> Block:
        """Return each block's scale in fp32. `factor` multiplies a scale before it is rounded."""
        if (math := self._compiled()) and rule.dtype in kernel.SCALE_DTYPES:
            numbers = rule.divisor, 1 if factor is None else factor[0], rule.smallest, rule.largest
            return kernel.scales(math, peaks, numbers, rule.dtype)
        xp = self.math.xp
        # On a GPU, torch would multiply by the reciprocal of a plain number, and round otherwise.
        scales = peaks / xp.full_like(peaks, rule.divisor)
        scales = (scales if factor is None else scales * factor).clip(rule.smallest, rule.largest)
        if rule.dtype == E8M0:
            scales = ((scales.view(xp.int32) + 0x7FFFFF) & 0x7F800000).view(xp.float32)
        else:
            scales = narrowed(self.math, scales, rule.dtype)
        return xp.where((peaks == 0) | (scales == 0), 1, scales)

    def misfits(self, element: Element, scales: Block, peaks: Block) -> Block:
        """Return each block's squared error under these scales, in 1024ths of the block's peak.

        The errors are cut to whole numbers, so their sum does not depend on its order. Codes and
        scales are computed apart, maybe on different machines, and must make the same choices.
        """
        if math := self._compiled(element):
            return kernel.misfits(math, self.data, self.block, element, scales, peaks)
        xp, scales = self.math.xp, scales.clip(min=SMALLEST_SCALE)
        inverses = xp.ones_like(scales) / scales
        units = (scales / peaks.clip(min=SMALLEST_SCALE)).clip(max=_MISFIT_UNITS) * _MISFIT_UNITS
        scaled = self._floats()
        for rows, inverse in _with_scales(self.math, scaled, inverses, self.block):
            rows *= inverse
        errors = abs(element.nearest(self.math, scaled)[1] - scaled)
        for rows, unit in _with_scales(self.math, errors, units, self.block):
            rows *= unit
        whole = xp.asarray(errors.clip(max=_MOST_UNITS), dtype=xp.int32)
        return _by_block(self.math, xp.sum, whole * whole, self.block)

    def encoded(self, element: Element, scales: Block) -> Encoding:
        """Return the codes that are nearest to the values over their scales."""
        if compiled := self._compiled(element):
            return Encoding(*kernel.encode(compiled, self.data, self.block, element, scales))
        math, scaled = self.math, self._floats()
        norm = _squared(math, scaled)
        strips = list(_with_scales(math, scaled, scales, self.block))
        for rows, scale in strips:
            rows /= scale
        quotients = narrowed(math, scaled, self.dtype) if element.divides_narrowly else scaled
        codes, values = element.nearest(math, quotients)
        scaled -= values
        for rows, scale in strips:
            rows *= scale
        if element.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return Encoding(codes, _squared(math, scaled), norm)

    def _floats(self) -> Block:
        """Return the values in fp32, in memory that may be overwritten."""
        values = self.math.floats(self.data, self.dtype)
        return values * 1 if self.dtype.size == 4 else values

    def _compiled(self, element: Element | None = None) -> NumpyMath | None:
        """Return the buffers to call the kernel with, if the kernel can do the work."""
        if isinstance(self.math, NumpyMath) and kernel.takes(self.dtype, element, self.block):
            return self.math
        return None


def decoded(
    math: NumpyMath,
    codes: Array,
    scales: Array,
    block: Shape,
    element: Element,
    dtype: DType,
    name: str,
) -> Array:
    """Return each code's value times its block's scale, rounded to a dtype. `codes` are bytes."""
    if kernel.takes(dtype, element, block):
        made = kernel.decode(math, codes, block, element, scales)
        if made is not None:
            return made
    table = element.values()
    if element.bits == 4:
        every = np.arange(256)
        table = np.stack([table[every & 15], table[every >> 4]], axis=1).view(np.uint64)[:, 0]
    values = math.look_up(table, codes, math.empty(codes.shape, table.dtype)).view(np.float32)
    for rows, scale in _with_scales(math, values, scales, block):
        rows *= scale
    return math.rounded(values, dtype, name)


def narrowed(math: Math, values: Block, dtype: DType) -> Block:
    """Return fp32 values after rounding them to a dtype."""
    return math.floats(math.rounded(values, dtype, "a scale"), dtype)


def grid(shape: Sequence[int], block: Shape) -> Shape:
    """Return how many blocks a matrix has along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, block))


def _strips(matrix: Block, height: int) -> Iterator[Block]:
    """Yield views as `[strips, rows, columns]`: all strips of this height, then a short one."""
    whole = len(matrix) - len(matrix) % height
    if whole:
        yield matrix[:whole].reshape(-1, height, matrix.shape[1])
    if whole < len(matrix):
        yield matrix[None, whole:]


def _by_block(math: Math, reduce: Callable[..., Block], matrix: Block, block: Shape) -> Block:
    """Reduce each block to one number, down the rows first, which reads long runs of memory."""
    (height, width), join = block, math.xp.concatenate
    if height > 1:
        matrix = join([reduce(strips, axis=1) for strips in _strips(matrix, height)])
    whole = matrix.shape[1] - matrix.shape[1] % width
    parts = [matrix[:, :whole].reshape(len(matrix), whole // width, width)]
    if whole < matrix.shape[1]:
        parts.append(matrix[:, None, whole:])
    return join([reduce(part, axis=2) for part in parts], axis=1)


def _with_scales(
    math: Math, matrix: Block, scales: Block, block: Shape
) -> Iterator[tuple[Block, Block]]:
    """Yield views of a matrix, each with its scales in a shape that broadcasts to the view."""
    (height, width), columns, done = block, matrix.shape[1], 0
    if height == 1 and not columns % width:
        yield matrix.reshape(len(matrix), -1, width), scales[:, :, None]
        return
    spread = math.xp.broadcast_to(scales[:, :, None], (*scales.shape, min(width, columns)))
    by_column = spread.reshape(len(scales), 1, -1)[:, :, :columns]
    for strips in _strips(matrix, height):
        yield strips, by_column[done : done + len(strips)]
        done += len(strips)


def _squared(math: Math, values: Block) -> Block:
    flat = values.reshape(-1)
    return math.xp.dot(flat, flat)
