"""Rounding fp32 to e4m3, faster than ml_dtypes and without importing it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def to_e4m3(scratch: Callable[[str, int], Array], bits: Array, out: Array) -> None:
    """Round the bits of finite fp32 values under 464 to the nearest e4m3, with ties to even.

    Adding a power of two that is 2^20 times a value leaves its 3 leading bits, rounded, at the low
    end of the sum. Small values share one such power, which makes them subnormal.
    """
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
