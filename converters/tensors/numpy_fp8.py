"""Rounding fp32 to 8-bit floats, many times as fast as ml_dtypes does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unshard.converters.tensors.dtypes import E8M0, DType

Array = NDArray[Any]


def to_float8(dtype: DType, scratch: Callable[[str, int], Array], bits: Array, out: Array) -> None:
    """To e8m0 for powers of two; to e4m3, nearest even, for finite values under 464.

    Adding a power of two that is 2^20 times a value leaves its 3 leading bits, rounded, at the low
    end of the sum. Small values share one such power, which makes them subnormal.
    """
    if dtype == E8M0:
        out[...] = bits >> 23
        return
    size, power = (scratch(name, bits.nbytes).view(np.uint32) for name in ("size", "power"))
    np.bitwise_and(bits, 0x7FFFFFFF, out=size)
    np.bitwise_and(bits, 0x7F800000, out=power)
    power.clip(np.uint32(121 << 23), np.uint32(255 << 23), out=power)  # np.maximum is slower.
    power += 20 << 23
    np.add(size.view(np.float32), power.view(np.float32), out=size.view(np.float32))
    power >>= 20
    size += power
    out[...] = size
    out -= 141 << 3 & 0xFF
    out |= np.signbit(bits.view(np.float32)).view(np.uint8) * np.uint8(0x80)
