"""Codes and scales as lazy tensors, made from a plain matrix.

A block's scale is normally its largest magnitude over the format's largest value. A block that was
quantised before keeps its old scale if that still fits, so values that training did not change
keep their codes. The old scale comes from the published model, or else from the values themselves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from math import floor, isfinite, log2, prod
from typing import ClassVar, NamedTuple

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.quant import kernel
from unshard.converters.quant.blockwise import SMALLEST_SCALE, Blocks, ScaleRule, grid
from unshard.converters.quant.by_products import Shelf
from unshard.converters.quant.decoding import divided, sized
from unshard.converters.quant.elements import FP4, FP8, Element
from unshard.converters.quant.scheme import Matrix
from unshard.converters.quant.side_inputs import beside, maximum
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import E4M3, E8M0, FLOAT16, FLOAT32, DType
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Shape, concat, overlay, stack

_ON_A_GRID = 400
"""A block whose mean misfit is under this was rounded to that grid before. The misfit is a seventh
of a step of INT4, squared. Hardly one in a million blocks of normal values fits so well."""
_BFLOAT16_NOISE = 2
"""The mean misfit of values that were decoded to bfloat16, and have not changed since."""
_SMALLEST_E4M3, _LARGEST_FLOAT16, _LARGEST_BFLOAT16 = 2.0**-9, 65504.0, 255 * 2.0**120
_SHELF = Shelf()


class Recipe(NamedTuple):
    """How to store one matrix."""

    element: Element
    block: Shape
    codes: DType
    """The dtype that the codes are packed into."""
    scales: DType
    powers_of_two: bool = False


def encoded_matrix(
    matrix: Matrix,
    recipe: Recipe,
    old_scales: LazyTensor | None = None,
    overall: LazyTensor | None = None,
) -> tuple[LazyTensor, LazyTensor]:
    """Return a matrix's codes and scales.

    Args:
        matrix: The plain matrix.
        recipe: The form to give the matrix.
        old_scales: The scales of the published model, which are kept wherever they still fit.
        overall: For NVFP4, the number that divides every scale.
    """
    name, source = matrix.name, matrix.tensor
    recipe = recipe._replace(block=sized(recipe.block, source.shape))
    height, width = recipe.block
    multiple = max(width if height == 1 else 1, 8 * recipe.codes.size // recipe.element.bits)
    if source.shape[1] % multiple:
        raise UnshardError(
            f"{name} takes {source.shape[1]} inputs, and the scheme needs a multiple of "
            f"{multiple}. Use --quantize fp8-rows, which takes any width."
        )
    if old_scales and old_scales.shape == grid(source.shape, recipe.block):
        if old_scales.dtype.name == "uint8":
            old_scales = replace(old_scales, dtype=E8M0)
        old_scales = beside(source, name, old_scales)
    else:
        old_scales = None
    given = name, source, recipe.block, recipe, old_scales, overall
    scales = _Scales(*given)
    return _Codes(*given, scales, matrix.errors).tensor(recipe.codes), scales.tensor(recipe.scales)


def encoded_stack(
    matrix: Matrix, recipe: Recipe, old_scales: LazyTensor | None = None
) -> tuple[LazyTensor, LazyTensor]:
    """Return the codes and scales of a matrix, or of a stack in which each expert has a grid."""
    if len(matrix.tensor.shape) == 2:
        return encoded_matrix(matrix, recipe, old_scales)
    experts = matrix.tensor.unstack()
    fits = old_scales and old_scales.shape[:1] == (len(experts),)
    olds = old_scales.unstack() if old_scales and fits else [None for _ in experts]
    made = [encoded_matrix(replace(matrix, tensor=e), recipe, old) for e, old in zip(experts, olds)]
    return stack([codes for codes, _ in made]), stack([scales for _, scales in made])


@dataclass(frozen=True, eq=False)
class _Peaks(Computed):
    """The largest magnitude in each block of the matrix `source`."""

    block: Shape

    @property
    def span(self) -> Shape:
        """The rows and columns of `source` that one element of the result stands for."""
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

    @property
    def is_compiled(self) -> bool:
        stored = not any(isinstance(piece.store, Computed) for piece in self.source.pieces)
        return stored and kernel.takes(self.source.dtype, None, self.block)

    def source_box(self, box: Box) -> Box:
        sides = zip(box, self.span, self.source.shape)
        return tuple([range(side.start * n, min(side.stop * n, end)) for side, n, end in sides])

    def inputs(self, box: Box) -> list[LazyTensor]:
        return [self.source.crop(self.source_box(box))]

    def tensor(self, dtype: DType) -> LazyTensor:
        """Cut the result where ranks' shards end, so that each rank can encode its own shard."""
        whole = super().tensor(dtype)
        sides = []
        for axis, (block, span, end) in enumerate(zip(self.block, self.span, self.shape)):
            inner = {edge // span for edge in _shard_edges(self.source, axis) if not edge % block}
            sides.append([range(*ends) for ends in pairwise(sorted({0, *inner, end}))])
        if all(len(side) == 1 for side in sides):
            return whole
        corners = ((box, tuple(side.start for side in box)) for box in product(*sides))
        return overlay([whole.crop(box).at(corner, whole.shape) for box, corner in corners])

    def finite_peaks(self, values: Blocks) -> Block:
        peaks = values.peaks()
        values.math.later(self._require_finite, peaks.max())
        return peaks

    def _require_finite(self, peak: float) -> None:
        if not isfinite(peak):
            raise UnshardError(
                f"{self.name} holds NaN or inf, which would spoil its whole block, so it cannot "
                "be quantised. Use an earlier save, or leave out --quantize."
            )

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        peaks = self.finite_peaks(Blocks(math, blocks[0], self.source.dtype, self.block))
        return math.rounded(peaks, dtype, self.name)


@dataclass(frozen=True, eq=False)
class _Scales(_Peaks):
    """The scale of each block of the matrix `source`."""

    recipe: Recipe
    old: LazyTensor | None
    overall: LazyTensor | None

    roles: ClassVar[tuple[str, ...]] = "further scales", "further scales"

    def inputs(self, box: Box) -> list[LazyTensor]:
        found = super().inputs(box)
        if self.old:
            found.append(self.old.crop(divided(self.source_box(box), self.block)))
        return [*found, self.overall] if self.overall else found

    def chosen(self, values: Blocks, blocks: Sequence[Block]) -> tuple[Block, Block]:
        """Return the scales as they are stored, and as they multiply the codes. Both are fp32."""
        math, xp, element = values.math, values.math.xp, self.recipe.element
        peaks, size = self.finite_peaks(values), prod(map(min, self.block, self.source.shape))
        overall = math.floats(blocks[-1], FLOAT32) if self.overall else None

        def effective(scales: Block) -> Block:
            return scales if overall is None else scales / overall

        def misfits(scales: Block) -> Block:
            return values.misfits(element, effective(scales), peaks)

        scales = values.scales(peaks, self._rule(element.peak), overall)
        if self.old:
            old = math.floats(blocks[1], self.old.dtype)
            holds_peak = (peaks / element.reach <= effective(old)) & (old > 0) & xp.isfinite(old)
            old, allowed = xp.where(holds_peak, old, scales), misfits(scales)
            allowed += allowed // 16 + _BFLOAT16_NOISE * size
            scales = xp.where(misfits(old) <= allowed, old, scales)
        else:
            best = _ON_A_GRID * size
            for peak in element.other_peaks:
                other = values.scales(peaks, self._rule(peak), overall)
                misfit = misfits(other)
                better = misfit < best
                scales, best = xp.where(better, other, scales), xp.where(better, misfit, best)
        return scales, effective(scales)

    def _rule(self, peak: float) -> ScaleRule:
        """Return how to find the scales that bring each block's largest magnitude to `peak`."""
        recipe = self.recipe
        if self.overall:
            return ScaleRule(peak, _SMALLEST_E4M3, FP8.largest, E4M3)
        # No code may decode to inf, so the largest values of a dtype are clipped.
        limit = _LARGEST_FLOAT16 if self.source.dtype == FLOAT16 else _LARGEST_BFLOAT16
        largest = limit / recipe.element.largest
        if recipe.powers_of_two:
            return ScaleRule(peak, SMALLEST_SCALE, 2.0 ** floor(log2(largest)), E8M0)
        # A scale below the normal numbers would have too few digits for 8-bit codes.
        smallest = SMALLEST_SCALE if recipe.element.bits == 8 else 0
        return ScaleRule(peak, smallest, largest * (1 - 2.0**-8), recipe.scales)

    @property
    def is_by_product(self) -> bool:
        return True

    def known(self, box: Box, read: object) -> Block | None:
        return _SHELF.take(self, box)

    def stored(self, math: Math, scales: Block, dtype: DType) -> Block:
        """Return fp32 scales in the dtype that stores them."""
        if dtype == E4M3 and math.xp is np:
            # The scales are values of e4m3 already, so only their exponents need another bias.
            return ((scales * np.float32(2.0**-120)).view(np.uint32) >> 20).astype(np.uint8)
        if dtype.size > 1 or dtype == E4M3:
            return math.rounded(scales, dtype, self.name)
        exponents = math.xp.asarray(scales.view(math.xp.int32) >> 23, dtype=math.xp.uint8)
        return _bytes_as(math, exponents, dtype)

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        scales, _ = self.chosen(Blocks(math, blocks[0], self.source.dtype, self.block), blocks)
        return self.stored(math, scales, dtype)


@dataclass(frozen=True, eq=False)
class _Codes(_Scales):
    """The packed codes of the matrix `source`."""

    scales: _Scales
    errors: RoundingErrors

    @property
    def is_by_product(self) -> bool:
        return False

    @property
    def span(self) -> Shape:
        return 1, 8 * self.recipe.codes.size // self.recipe.element.bits

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values = Blocks(math, blocks[0], self.source.dtype, self.block)
        scales, effective = self.chosen(values, blocks)
        if math.xp is np:  # A running model's values change, so its scales are never kept.
            stored = self.stored(math, scales, self.recipe.scales).copy()
            _SHELF.put(self.scales, divided(self.source_box(box), self.block), stored)
        made = values.encoded(self.recipe.element, effective)
        math.later(partial(self.errors.add, self.name), made.error, made.norm)
        return _bytes_as(math, made.codes, dtype)


def peak_of(name: str, matrix: LazyTensor) -> LazyTensor:
    """Return a matrix's largest magnitude, as an fp32 tensor of one element."""
    return maximum(name, _Peaks(name, matrix, (128, 128)).tensor(FLOAT32))


def overall_scale(
    matrix: Matrix, peaks: Sequence[LazyTensor], old: LazyTensor | None
) -> LazyTensor:
    """Return NVFP4's scale for a whole matrix, which brings the blocks' scales into e4m3's range.

    `peaks` are those of the matrices that share the scale. `old` is the published model's
    overall scale, which is kept if it still does so.
    """
    old = beside(matrix.tensor, matrix.name, old) if old and old.shape == (1,) else None
    return _Overall(matrix.name, concat(peaks), old, prod(matrix.tensor.shape)).tensor(FLOAT32)


@dataclass(frozen=True, eq=False)
class _Overall(Computed):
    old: LazyTensor | None
    elements: int

    roles: ClassVar[tuple[str, ...]] = ("published scale",)

    @property
    def shape(self) -> Shape:
        return (1,)

    @property
    def density(self) -> int:
        return self.elements

    def inputs(self, box: Box) -> list[LazyTensor]:
        return [self.source, self.old] if self.old else [self.source]

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        xp, top = math.xp, FP8.largest * FP4.largest
        peak = math.floats(blocks[0], FLOAT32).max().reshape(1)
        scale = xp.full_like(peak, top) / peak.clip(min=2.0**-64)
        if self.old:
            old = math.floats(blocks[1], self.old.dtype)
            fits = (top / 4 <= peak * old) & (peak * old <= FP8.largest * FP4.reach)
            scale = xp.where(fits, old, scale)
        return math.rounded(scale, dtype, self.name)


def _bytes_as(math: Math, data: Block, dtype: DType) -> Block:
    """Return rows of bytes as a block of a dtype. For numpy, a block holds only the bits."""
    return data.view(dtype.bits if math.xp is np else getattr(math.xp, dtype.name))


def _shard_edges(tensor: LazyTensor, axis: int) -> Iterator[int]:
    for box, store, offset, _ in tensor.pieces:
        if isinstance(store, Held):
            yield box[axis].start
        elif isinstance(store, Computed) and store.source.shape == tensor.shape and not offset:
            yield from _shard_edges(store.source, axis)
