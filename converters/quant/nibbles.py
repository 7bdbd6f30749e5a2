"""Four-bit codes: two to a byte, the low half first, with a scale for each group in a row."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors
from unshard.converters.quant.operations import Decoded, Encoded, squared
from unshard.converters.tensors.computed import Block, Math
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, Shape


class Grid(NamedTuple):
    """The sixteen values that the codes stand for."""

    values: tuple[float, ...]

    def of(self, math: Math, codes: Block) -> Block:
        xp = math.xp
        table = xp.asarray(self.values, dtype=xp.float32, device=codes.device)
        return table[xp.asarray(codes, dtype=xp.int32)]


@dataclass(frozen=True, eq=False)
class Unpacked(Decoded):
    grid: Grid

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        packed, scales = blocks[0].view(math.xp.uint8), math.floats(blocks[1], self.scales.dtype)
        codes = math.xp.stack([packed & 15, packed >> 4], axis=-1)
        values = self.grid.of(math, codes).reshape(*scales.shape, -1)
        values *= scales[..., None]
        return math.rounded(values.reshape(len(scales), -1), dtype, self.name)


@dataclass(frozen=True, eq=False)
class GroupScales(Encoded):
    @abstractmethod
    def scales(self, math: Math, peaks: Block) -> Block:
        """In fp32, from each group's largest magnitude."""

    def grouped(self, math: Math, block: Block) -> tuple[Block, Block]:
        """The values as `[rows, groups, width]`, and their scales."""
        values = math.floats(block, self.source.dtype).reshape(len(block), -1, self.block[1])
        peaks = math.xp.amax(abs(values), axis=-1)
        self.require_finite(peaks)
        return values, self.scales(math, peaks)

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        return math.rounded(self.grouped(math, blocks[0])[1], dtype, self.name)


@dataclass(frozen=True, eq=False)
class Packed(GroupScales):
    grid: Grid
    errors: RoundingErrors

    @abstractmethod
    def codes(self, math: Math, scaled: Block) -> Block:
        """As bytes."""

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        values, scales = self.grouped(math, blocks[0])
        codes = self.codes(math, values / scales[..., None])
        error = self.grid.of(math, codes) * scales[..., None] - values
        self.errors.add(self.name, squared(math, error), squared(math, values))
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        return packed.reshape(len(packed), -1).view(getattr(math.xp, dtype.name))


def require_width(name: str, shape: Shape, group: int, scheme: str) -> None:
    if shape[-1] % group:
        raise UnshardError(
            f"{name} takes {shape[-1]} inputs, and {scheme} needs a multiple of {group}. "
            "Use another scheme, or leave out --quantize."
        )
