"""Round a plain matrix to the values that bitsandbytes gives it when it quantises it on loading."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import ClassVar

import numpy as np

from unshard.converters.options import Rounding
from unshard.converters.quant.bitsandbytes import INT8_STEP, covered, scale_blocks, whole_blocks
from unshard.converters.tensors.computed import Block, Computed, Math, cast
from unshard.converters.tensors.dtypes import FLOAT16, FLOAT32, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, concat

BLOCK = 64
NESTED_BLOCK = 256
_AT_ONCE = 1 << 20
"""About how many elements of a matrix are in memory while its blocks' scales are found."""
_TINY = 1e-38
_FP4 = 0.0625, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0
_TABLES = {
    # The quantiles of a normal distribution, from the QLoRA paper's appendix E.
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sorted([0.0, *(sign * value / 12 for value in _FP4 for sign in (-1, 1))])),
}


def rounded_as(
    rounding: Rounding,
    name: str,
    matrix: LazyTensor,
    scales: LazyTensor | None = None,
    block: int = BLOCK,
) -> LazyTensor:
    """Return a matrix as bitsandbytes quantises and then dequantises it.

    `scales` are those that the run had for a 4-bit matrix, if its save holds them.
    """
    if rounding == "int8":
        return _RoundedRows(name, cast(name, matrix, FLOAT16)).tensor(matrix.dtype)
    if rounding.endswith("-double") and not scales:
        scales = _RoundedScales(name, block_maxima(name, matrix, block)).tensor(FLOAT32)
    table = _TABLES[rounding.removesuffix("-double")]
    return _RoundedBlocks(name, matrix, table, block, scales).tensor(matrix.dtype)


def block_maxima(name: str, matrix: LazyTensor, block: int) -> LazyTensor:
    """Return the largest magnitude in each block, in pieces that each need little memory."""
    rows = whole_blocks(matrix.shape, block)[0]
    rows *= max(_AT_ONCE // (rows * matrix.shape[1]), 1)
    every = range(matrix.shape[0])
    parts = (matrix.take(0, every[start : start + rows]) for start in every[::rows])
    return concat([_Maxima(name, part, block).tensor(FLOAT32) for part in parts])


def _maxima(math: Math, values: Block, block: int) -> Block:
    sizes, whole = abs(values), len(values) // block
    found = [math.xp.amax(sizes[: whole * block].reshape(whole, block), 1)]
    if whole * block < len(values):
        found.append(sizes[whole * block :].max().reshape(1))
    return math.xp.concatenate(found)


def _snap(math: Math, values: Block, table: Sequence[float], block: int) -> tuple[Block, Block]:
    """Scale each block to at most 1. Return the nearest entries of the table, and the scales."""
    xp, maxima = math.xp, _maxima(math, values, block)
    scale_blocks(values, 1 / maxima.clip(_TINY, None), block)
    entries = xp.asarray(table, dtype=xp.float32)
    # Counting the midpoints below each value is several times quicker than a binary search.
    codes = xp.zeros_like(values, dtype=xp.uint8)
    for midpoint in (entries[:-1] + entries[1:]) / 2:
        codes += (values > midpoint).view(xp.uint8)
    return entries[xp.asarray(codes, dtype=xp.int64)], maxima


@cache
def _dynamic_table() -> tuple[float, ...]:
    """Return the 256 values of a scale's code: seven decades, each with twice as many steps."""
    values = [0.0, 1.0]
    for decade in range(7):
        edges = np.linspace(0.1, 1, 2**decade + 1).astype(np.float32)
        middles = (edges[:-1] + edges[1:]) / np.float32(2) * np.float32(10.0 ** (decade - 6))
        values += [*middles.tolist(), *(-middles).tolist()]
    return tuple(sorted(values))


@dataclass(frozen=True, eq=False)
class _Maxima(Computed):
    """The largest magnitude in each block of the flattened matrix `source`."""

    block: int

    @property
    def shape(self) -> Shape:
        return (-(-prod(self.source.shape) // self.block),)

    @property
    def grain(self) -> Shape:
        return self.shape

    def inputs(self, box: Box) -> list[LazyTensor]:
        return [self.source]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values = math.floats(blocks[0], self.source.dtype).reshape(-1)
        return math.rounded(_maxima(math, values, self.block), dtype, self.name)


@dataclass(frozen=True, eq=False)
class _RoundedScales(Computed):
    """The scales in `source` after double quantisation, which centres them on their mean."""

    @property
    def grain(self) -> Shape:
        return self.shape

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        scales = math.floats(blocks[0], FLOAT32)
        mean = float(scales.mean(dtype=math.xp.float64))
        scales -= mean
        scales, maxima = _snap(math, scales, _dynamic_table(), NESTED_BLOCK)
        scale_blocks(scales, maxima, NESTED_BLOCK)
        scales += mean
        return math.rounded(scales, dtype, self.name)


@dataclass(frozen=True, eq=False)
class _RoundedBlocks(Computed):
    """The matrix `source` in 4 bits."""

    table: tuple[float, ...]
    block: int
    scales: LazyTensor | None
    """The scales that decode the blocks, if they are not the blocks' own largest magnitudes."""

    roles: ClassVar[tuple[str, ...]] = ("scales",)

    @property
    def grain(self) -> Shape:
        return whole_blocks(self.shape, self.block)

    def inputs(self, box: Box) -> list[LazyTensor]:
        # Every box asks for all the scales, so that a reader works them out once and keeps them.
        return [self.source.crop(box), *([self.scales] if self.scales else [])]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        matrix = math.floats(blocks[0], self.source.dtype)
        values, scales = _snap(math, matrix.reshape(-1), self.table, self.block)
        if self.scales:
            own = covered(box, self.shape, self.block)
            scales = math.floats(blocks[1], FLOAT32)[own.start : own.stop]
        scale_blocks(values, scales, self.block)
        return math.rounded(values.reshape(matrix.shape), dtype, self.name)


@dataclass(frozen=True, eq=False)
class _RoundedRows(Computed):
    """The float16 matrix `source` in 8 bits, with one scale for each row."""

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values = math.floats(blocks[0], FLOAT16)
        scales = math.xp.amax(abs(values), 1)[:, None]
        values *= 1 / scales.clip(1e-30, None) * 127
        values = values.round()
        values *= scales
        values *= INT8_STEP
        return math.rounded(values, dtype, self.name)
