"""The number formats that a single quantised value can have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from unshard.converters.tensors.computed import Block, Math
from unshard.converters.tensors.dtypes import DTYPES, E4M3, DType
from unshard.converters.tensors.numpy_math import Array, values_of


@dataclass(frozen=True)
class Element(ABC):
    """A number format. Its codes are bytes, or halves of bytes with the low half first."""

    bits: int
    largest: float
    """The largest magnitude that a code stands for."""
    peak: float
    """A block's scale is its largest magnitude divided by this number."""
    reach: float
    """A magnitude above this number is clipped by more than its neighbours are rounded."""
    other_peaks: tuple[float, ...] = ()
    """The largest code in a block that some quantiser has rounded before, if not `peak`."""
    divides_narrowly: bool = False
    """Whether a value over its scale is first rounded to the weight's own dtype."""

    @abstractmethod
    def values(self) -> Array:
        """Return the value of each code, in fp32."""

    @abstractmethod
    def nearest(self, math: Math, scaled: Block) -> tuple[Block, Block]:
        """Return the nearest code of each fp32 value as a byte, and the value of that code."""


@dataclass(frozen=True)
class _Float8(Element):
    dtype: DType = E4M3

    def values(self) -> Array:
        return values_of(self.dtype)

    def nearest(self, math: Math, scaled: Block) -> tuple[Block, Block]:
        codes = math.rounded(scaled.clip(-self.largest, self.largest), self.dtype, "a code")
        return codes.view(math.xp.uint8), math.floats(codes, self.dtype)


_FP4_SIZES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


@dataclass(frozen=True)
class _Float4(Element):
    def values(self) -> Array:
        return np.array([*_FP4_SIZES, *(-size for size in _FP4_SIZES)], np.float32)

    def nearest(self, math: Math, scaled: Block) -> tuple[Block, Block]:
        """Round ties toward zero, as ModelOpt does for MXFP4."""
        xp, size = math.xp, abs(scaled)
        codes = xp.zeros_like(size, dtype=xp.uint8)
        for below, above in pairwise(_FP4_SIZES):
            codes += size > (below + above) / 2
        # Each step between codes is 1/2 up to the code 4, then 1, and 2 after the code 6.
        halves = codes + (codes.clip(min=4) - 4) + 2 * (codes.clip(min=6) - 6)
        values = xp.copysign(xp.asarray(halves, dtype=xp.float32) / 2, scaled)
        return codes | xp.signbit(scaled).view(xp.uint8) << 3, values


@dataclass(frozen=True)
class _Int4(Element):
    def values(self) -> Array:
        return np.arange(-8, 8, dtype=np.float32)

    def nearest(self, math: Math, scaled: Block) -> tuple[Block, Block]:
        steps = scaled.round().clip(-8, 7)
        return math.xp.asarray(steps + 8, dtype=math.xp.uint8), steps


FP8 = _Float8(bits=8, largest=448, peak=448, reach=464)
FP8_E5M2 = _Float8(bits=8, largest=57344, peak=57344, reach=61440, dtype=DTYPES["float8_e5m2"])
"""Only read."""
FP4 = _Float4(bits=4, largest=6, peak=6, reach=7)
INT4 = _Int4(bits=4, largest=8, peak=7.5, reach=8.5, other_peaks=(7, 8), divides_narrowly=True)
"""Rounded as compressed-tensors rounds. Kimi's releases and their trainers have a peak of 7."""
FLOAT8_ELEMENTS: dict[DType, Element] = {each.dtype: each for each in (FP8, FP8_E5M2)}
