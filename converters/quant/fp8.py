"""Block FP8, as DeepSeek-V3 and Qwen3 are published: `X` in e4m3, times `X_scale_inv`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.quant.operations import (
    SMALLEST_SCALE,
    Decoded,
    Encoded,
    each_matrix,
    grid,
    power_of_two,
    squared,
)
from unshard.converters.quant.scheme import Scheme, require_shape
from unshard.converters.tensors.computed import Block, Math
from unshard.converters.tensors.dtypes import BFLOAT16, E4M3, E8M0, FLOAT32, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, Tensors
from unshard.converters.tensors.numpy_math import NumpyMath

LARGEST = 448.0
_SCALES = "_scale_inv"
_SCALE_DTYPES = "float32", "bfloat16", "float16", E8M0.name


@dataclass(frozen=True)
class Fp8(Scheme):
    scale_dtype: DType = FLOAT32

    title: ClassVar[str] = "FP8"
    methods: ClassVar[tuple[str, ...]] = ("fp8",)
    lists: ClassVar[tuple[str, ...]] = "modules_to_not_convert", "ignored_layers"

    def __post_init__(self) -> None:
        block = self.stated.get("weight_block_size", None if self.stated else [128, 128])
        if not block:
            raise UnshardError("FP8 with one scale for a tensor or a row")
        if not (
            isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2
        ):
            raise UnshardError(f"FP8 with the weight_block_size {block!r}")
        for name, usual in ("fmt", "e4m3"), ("activation_scheme", "dynamic"):
            if self.stated.get(name, usual) != usual:
                raise UnshardError(f"FP8 with the {name} {self.stated[name]!r}")

    @property
    def block(self) -> Shape:
        return tuple(self.stated.get("weight_block_size", (128, 128)))

    def fields(self) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.block),
        }

    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name, tensor in stored.items():
            if tensor.dtype == E4M3 and len(tensor.shape) > 1:
                short = name.removesuffix("weight") + "scale"  # DeepSeek's own code calls it so.
                yield name, (name, short if short in stored else name + _SCALES)

    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        codes, scales = parts
        if scales.dtype.name == "uint8":
            scales = replace(scales, dtype=E8M0)
        wanted = *codes.shape[:-2], *grid(codes.shape[-2:], self.block)
        require_shape("scales", scales, wanted, _SCALE_DTYPES)
        return each_matrix(
            lambda *own: _Values(name, own[0], own[1], self.block).tensor(BFLOAT16), codes, scales
        )

    def encode(self, name: str, tensor: LazyTensor, errors: RoundingErrors) -> Tensors:
        how = self.block, self.stated.get("scale_fmt") == "ue8m0" or self.scale_dtype == E8M0
        return {
            name: each_matrix(lambda m: _Codes(name, m, *how, errors).tensor(E4M3), tensor),
            name + _SCALES: each_matrix(
                lambda m: _Scales(name, m, *how).tensor(self.scale_dtype), tensor
            ),
        }


@dataclass(frozen=True, eq=False)
class _Values(Decoded):
    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        """A block has only 256 values, so looking them up is quicker than computing each."""
        assert isinstance(math, NumpyMath)  # Only files hold codes.
        codes, scales = blocks[0], math.floats(blocks[1], self.scales.dtype)
        unscaled = math.floats(np.arange(256, dtype=np.uint8), E4M3)
        tables = math.rounded(scales[:, :, None] * unscaled, dtype, self.name).reshape(-1)
        kind = np.min_scalar_type(len(tables))
        starts = np.arange(0, len(tables), 256, dtype=kind).reshape(scales.shape)
        places = math.empty(codes.shape, kind)
        places[...] = codes
        for rows, start in _by_block(math, places, starts, self.block):
            rows += start
        return math.look_up(tables, places, math.empty(codes.shape, dtype.bits))


@dataclass(frozen=True, eq=False)
class _Scales(Encoded):
    powers_of_two: bool

    def scales(self, math: Math, block: Block) -> Block:
        xp, (height, width), dtype = math.xp, self.block, self.source.dtype
        # Without their sign, the bits of floats are in the order of their sizes.
        bits = 8 * dtype.size
        sizes = block.view(getattr(xp, f"int{bits}")) & (1 << bits - 1) - 1
        # Down the rows first, which takes long runs of memory at a time.
        sizes = xp.concatenate([xp.amax(strips, axis=1) for strips in _strips(sizes, height)])
        sizes = math.floats(sizes.view(block.dtype), dtype)
        peaks = xp.concatenate([xp.amax(strips, axis=1) for strips in _strips(sizes.T, width)]).T
        self.require_finite(peaks)
        # On a GPU, torch would multiply by the reciprocal of a plain number, and round otherwise.
        scales = (peaks / xp.full_like(peaks, LARGEST)).clip(min=SMALLEST_SCALE)
        scales[peaks == 0] = 1
        return power_of_two(math, scales) if self.powers_of_two else scales

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        return math.rounded(self.scales(math, blocks[0]), dtype, self.name)


@dataclass(frozen=True, eq=False)
class _Codes(_Scales):
    errors: RoundingErrors

    @property
    def span(self) -> Shape:
        return 1, 1

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        scales, values = self.scales(math, blocks[0]), math.floats(blocks[0], self.source.dtype)
        strips, norm = list(_by_block(math, values, scales, self.block)), squared(math, values)
        for rows, own in strips:
            rows /= own
        codes = math.rounded(values, dtype, self.name)
        values -= math.floats(codes, dtype)
        for rows, own in strips:
            rows *= own
        self.errors.add(self.name, squared(math, values), norm)
        return codes


def _strips(matrix: Block, height: int) -> Iterator[Block]:
    """Views as `[strips, rows, columns]`: the whole strips of that height, then a short one."""
    whole = len(matrix) - len(matrix) % height
    if whole:
        yield matrix[:whole].reshape(-1, height, matrix.shape[1])
    if whole < len(matrix):
        yield matrix[None, whole:]


def _by_block(
    math: Math, matrix: Block, scales: Block, block: Shape
) -> Iterator[tuple[Block, Block]]:
    """Those views, each with the scale of every column in each of its strips."""
    spread = math.xp.broadcast_to(scales[:, :, None], (*scales.shape, block[1]))
    by_column, done = spread.reshape(len(scales), 1, -1)[:, :, : matrix.shape[1]], 0
    for strips in _strips(matrix, block[0]):
        yield strips, by_column[done : done + len(strips)]
        done += len(strips)
