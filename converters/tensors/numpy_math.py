"""Arithmetic on blocks in numpy, rounding as torch does, in buffers that are reused."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unshard.converters.tensors import compiled
from unshard.converters.tensors.computed import overflow
from unshard.converters.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from unshard.converters.tensors.lazy import Shape
from unshard.converters.tensors.numpy_fp8 import to_e4m3

Array = NDArray[Any]
STEP = 1 << 17
"""The number of elements that stay in the CPU's cache through several passes."""
_INFINITY = {BFLOAT16: 0x7F80, FLOAT16: 0x7C00}
_BYTE, _U32, _F32 = np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.float32)


class NumpyMath:
    """The `Math` for files, with one thread's buffers.

    A block holds the bits of its values as unsigned integers, because numpy has no bfloat16.
    """

    xp: Any = np

    def __init__(self) -> None:
        self._buffers: dict[int | str, Array] = {}
        self.in_use = 0

    def scratch(self, purpose: int | str, size: int) -> Array:
        """Return bytes that are valid until the next call with the same purpose."""
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers[purpose] = np.empty(size, _BYTE)
        return self._buffers[purpose][:size]

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Return an unfilled array that is valid until `release` frees its buffer."""
        self.in_use += 1
        return self.scratch(self.in_use, prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def release(self, in_use: int) -> None:
        """Free the arrays that `empty` has returned since `self.in_use` had this value."""
        self.in_use = in_use

    def floats(self, block: Array, dtype: DType) -> Array:
        """Return a block's values in fp32. They may share the block's memory."""
        if dtype == FLOAT32:
            return block.view(_F32)
        out = self.empty(block.shape, _F32)
        if dtype == BFLOAT16:
            np.left_shift(block, 16, out=out.view(_U32), dtype=_U32)
        elif dtype.size <= 2:
            self.look_up(values_of(dtype), block, out)
        else:
            out[...] = block.view(dtype.numpy)  # torch takes doubles through fp32 too.
        return out

    def rounded(self, values: Array, dtype: DType, name: str) -> Array:
        """Return fp32 values as a block of a dtype. An overflow is an error that names `name`."""
        if dtype == FLOAT32:
            return values.view(_U32)
        out = self.empty(values.shape, dtype.bits)
        if dtype.size == 8:
            out.view(dtype.numpy)[...] = values
            return out
        source, target = np.ascontiguousarray(values).reshape(-1).view(_U32), out.reshape(-1)
        if dtype == BFLOAT16 and compiled.library() and compiled.round_to_bfloat16(source, target):
            return out
        narrow = {BFLOAT16: self._to_bfloat16, FLOAT16: self._to_float16}.get(dtype)
        narrow = narrow or partial(to_e4m3, self.scratch)
        for start in range(0, len(source), STEP):
            narrow(source[start : start + STEP], target[start : start + STEP])
        if dtype.size > 1 and not all_finite(out, dtype):
            self._check_range(np.isfinite(values), out, dtype, name)
        return out

    def cast(self, block: Array, source: DType, target: DType, name: str) -> Array:
        """Return a block in another dtype. An overflow is an error that names `name`."""
        if (source, target) == (BFLOAT16, FLOAT16):
            out = self.look_up(_bfloat16_as_float16(), block, self.empty(block.shape, target.bits))
        else:
            out = self.rounded(self.floats(block, source), target, name)
        if source != FLOAT32 and not all_finite(out, target):
            wide = block.view(np.float64) if source.size == 8 else self.floats(block, source)
            self._check_range(np.isfinite(wide), out, target, name)
        return out

    def add(self, total: Array, block: Array, dtype: DType, weight: float) -> None:
        """Add `weight` times a block's values to `total`, which is a contiguous fp32 array."""
        if dtype == BFLOAT16 and compiled.library():
            compiled.add(total, np.ascontiguousarray(block), weight)
            return
        values = self.floats(block, dtype)
        if weight != 1:
            values *= weight
        total += values

    def product(self, left: Array, right: Array) -> Array:
        """Return the product of two fp32 matrices."""
        return np.matmul(left, right, out=self.empty((len(left), right.shape[1]), _F32))

    def later(self, function: Callable[..., None], *scalars: Any) -> None:
        """Call a function with the scalars as floats. With numpy there is nothing to wait for."""
        function(*map(float, scalars))

    def look_up(self, table: Array, indexes: Array, out: Array) -> Array:
        """Fill `out` with `table[indexes]`, without making a wide copy of all indexes."""
        source, target = np.ascontiguousarray(indexes).reshape(-1), out.reshape(-1)
        if source.itemsize == table.itemsize == 2 and len(table) == 1 << 16 and compiled.library():
            compiled.look_up(table, source, target)
            return out
        wide = self.scratch("indexes", STEP * np.dtype(np.intp).itemsize).view(np.intp)
        for start in range(0, len(source), STEP // 4):
            part = source[start : start + STEP // 4]
            wide[: len(part)] = part
            table.take(wide[: len(part)], out=target[start : start + len(part)], mode="wrap")
        return out

    def _check_range(self, finite: Array, out: Array, dtype: DType, name: str) -> None:
        if (finite & ~np.isfinite(self.floats(out, dtype))).any():
            raise overflow(name, dtype)

    def _to_bfloat16(self, bits: Array, out: Array) -> None:
        """Round to the nearest even value with integers, since ml_dtypes is slow to import."""
        scratch = self.scratch("rounding", 4 * STEP + 4)
        work = scratch.view(_U32)[: len(bits)]
        np.right_shift(bits, 16, out=work)
        work &= 1
        work += bits
        work += 0x7FFF
        # Seen two bytes later, each number has its upper half where a narrowing copy keeps it.
        out[...] = scratch[2:-2].view(_U32)[: len(bits)]
        if np.isnan(bits.view(_F32).max()):
            out[np.isnan(bits.view(_F32))] = 0x7FC0

    def _to_float16(self, bits: Array, out: Array) -> None:
        """Round to float16. numpy's own cast is ten times slower on tiny values.

        Adding a power of two that is 2^13 times a value leaves its 10 leading bits, rounded, at
        the low end of the sum. Small values share one such power, which makes them subnormal.
        """
        size, power = (self.scratch(n, 4 * STEP).view(_U32)[: len(bits)] for n in ("size", "power"))
        np.bitwise_and(bits, 0x7FFFFFFF, out=size)
        if size.max() >= 0x477FF000:  # Some value rounds to inf, or is NaN.
            out.view(np.float16)[...] = bits.view(_F32)
            return
        np.bitwise_and(size, 0x7F800000, out=power)
        power.clip(np.uint32(113 << 23), np.uint32(255 << 23), out=power)
        power += 13 << 23
        np.add(size.view(_F32), power.view(_F32), out=size.view(_F32))
        power >>= 13
        size += power
        size -= 126 << 10
        np.right_shift(bits, 16, out=power)
        power &= 0x8000
        size += power
        out[...] = size


def all_finite(values: Array, dtype: DType) -> bool:
    """Return whether no value is NaN or inf. The array may hold the values or their bits."""
    if dtype not in _INFINITY:
        return bool(np.isfinite(values.view(dtype.numpy)).all())
    # For 16-bit floats, one integer maximum for each sign is much quicker.
    limit, bits = _INFINITY[dtype], values.view(np.uint16)
    return bool(bits.max() < 0x8000 + limit and bits.view(np.int16).max() < limit)


@cache
def values_of(dtype: DType) -> Array:
    """Return the value of each bit pattern of a narrow dtype, in fp32."""
    return np.arange(1 << 8 * dtype.size).astype(dtype.bits).view(dtype.numpy).astype(_F32)


@cache
def _bfloat16_as_float16() -> Array:
    return (np.arange(1 << 16, dtype=_U32) << 16).view(_F32).astype(np.float16).view(np.uint16)
