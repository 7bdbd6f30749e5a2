"""MXFP4, as GPT-OSS is published: stacks of `[in, out]` matrices, stored the other way round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.quant.nibbles import Grid, GroupScales, Packed, Unpacked, require_width
from unshard.converters.quant.operations import (
    SMALLEST_SCALE,
    each_matrix,
    exponents,
    power_of_two,
)
from unshard.converters.quant.scheme import Scheme, require_shape
from unshard.converters.tensors.computed import Block, Math
from unshard.converters.tensors.dtypes import BFLOAT16, DTYPES, E8M0, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece, Shape, Tensors

_SIZES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_GRID = Grid((*_SIZES, *(-size for size in _SIZES)))
_GROUP, _BYTES = 32, 16
_BLOCK, _UINT8 = (1, _GROUP), DTYPES["uint8"]


@dataclass(frozen=True)
class Mxfp4(Scheme):
    title: ClassVar[str] = "MXFP4"
    methods: ClassVar[tuple[str, ...]] = ("mxfp4",)
    lists: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)

    def fields(self) -> dict[str, Any]:
        return {"quant_method": "mxfp4"}

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name in (n.removesuffix("_blocks") for n in stored if n.endswith("_blocks")):
            yield name, (f"{name}_blocks", f"{name}_scales")

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, scales = parts
        if len(codes.shape) != 4:
            raise UnshardError(f"its blocks are {list(codes.shape)}, which is no stack of experts.")
        require_shape("blocks", codes, (*codes.shape[:-1], _BYTES), ["uint8"])
        require_shape("scales", scales, codes.shape[:-1], ["uint8", E8M0.name])

        def matrix(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
            return _Values(name, codes, scales, _BLOCK, _GRID).tensor(BFLOAT16).transposed()

        return each_matrix(matrix, codes, replace(scales, dtype=E8M0), axes=3)

    def encode(self, name: str, tensor: LazyTensor, errors: RoundingErrors) -> Tensors:
        turned = tensor.permuted((0, 2, 1))
        require_width(name, turned.shape, _GROUP, self.title)
        return {
            f"{name}_blocks": each_matrix(
                lambda m: _in_groups(_Codes(name, m, _BLOCK, _GRID, errors).tensor(_UINT8)), turned
            ),
            f"{name}_scales": each_matrix(
                lambda m: _Scales(name, m, _BLOCK).tensor(_UINT8), turned
            ),
        }


@dataclass(frozen=True, eq=False)
class _Values(Unpacked):
    per_element: ClassVar[int] = 2


@dataclass(frozen=True, eq=False)
class _Scales(GroupScales):
    def scales(self, math: Math, peaks: Block) -> Block:
        largest = math.xp.full_like(peaks, _SIZES[-1])
        return power_of_two(math, (peaks / largest).clip(min=SMALLEST_SCALE))

    def compute(self, math: Math, blocks: Any, box: Box, dtype: DType) -> Block:
        return exponents(math, self.grouped(math, blocks[0])[1])


@dataclass(frozen=True, eq=False)
class _Codes(Packed, _Scales):
    @property
    def span(self) -> Shape:
        return 1, 2

    def codes(self, math: Math, scaled: Block) -> Block:
        """Ties go toward zero, as in ModelOpt."""
        xp, size = math.xp, abs(scaled)
        codes = (scaled < 0).view(xp.uint8) << 3
        for below, above in pairwise(_SIZES):
            codes += size > (below + above) / 2
        return codes


def _in_groups(codes: LazyTensor) -> LazyTensor:
    """`[rows, bytes]` as `[rows, groups, 16]`."""
    pieces = tuple(
        Piece(
            (rows, range(columns.start // _BYTES, columns.stop // _BYTES), range(_BYTES)),
            store,
            offset,
            (strides[0], _BYTES, 1),
        )
        for (rows, columns), store, offset, strides in codes.pieces
    )
    return LazyTensor((codes.shape[0], codes.shape[1] // _BYTES, _BYTES), codes.dtype, pieces)
