"""Casts between floating types, rounding as torch does.

Values travel as unsigned integers of their width, since numpy has no bfloat16 of its own.
"""

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from unshard.converters.files.reader import Array, Reader

_INFINITY = {BFLOAT16: 0x7F80, FLOAT16: 0x7C00}
_STEP = 1 << 17  # Elements that stay in cache through several passes.


def overflow(name: str, dtype: DType) -> UnshardError:
    return UnshardError(
        f"{name} holds a finite value that overflows to inf in {dtype}. "
        "Use a dtype with more range: bfloat16, float32, or keep."
    )


def widen(bits: Array, dtype: DType, out: Array) -> Array:
    """The values in fp32: in `out`, unless they are fp32 already."""
    if dtype == FLOAT32:
        return bits.view(np.float32)
    if dtype == BFLOAT16:
        np.left_shift(bits, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        with np.errstate(all="ignore"):
            out[...] = bits.view(dtype.numpy)
    return out


def cast(bits: Array, source: DType, target: DType, reader: Reader, name: str) -> Array:
    if source == target:
        return bits
    # torch takes doubles through fp32 too.
    wide = widen(bits, source, reader.buffer("wide", bits.shape, FLOAT32.numpy))
    out = wide.view(np.uint32)
    if target != FLOAT32:
        out = reader.buffer("cast", bits.shape, target.bits)
    if target == BFLOAT16:
        _round_to_bfloat16(wide.reshape(-1).view(np.uint32), out.reshape(-1), reader)
    elif target != FLOAT32:
        with np.errstate(all="ignore"):
            out.view(target.numpy)[...] = wide
    if not all_finite(out, target):
        finite = np.isfinite(bits.view(np.float64) if source.size == 8 else wide)
        if (finite & ~np.isfinite(widen(out, target, np.empty_like(wide)))).any():
            raise overflow(name, target)
    return out


def all_finite(values: Array, dtype: DType) -> bool:
    """`values` may be typed, or bits."""
    if dtype not in _INFINITY:
        return bool(np.isfinite(values.view(dtype.numpy)).all())
    # For 16-bit floats, one integer maximum for each sign is much quicker.
    limit, bits = _INFINITY[dtype], values.view(np.uint16)
    return bool(bits.max() < 0x8000 + limit and bits.view(np.int16).max() < limit)


def _round_to_bfloat16(source: Array, target: Array, reader: Reader) -> None:
    """Rounds to nearest even in integer arithmetic, which is twice as fast as ml_dtypes."""
    scratch = reader.buffer("rounding", (_STEP + 1,), np.dtype(np.uint32))
    # Seen two bytes later, each number has its upper half where a narrowing copy keeps it.
    upper = scratch.view(np.uint8)[2:-2].view(np.uint32)
    for start in range(0, len(source), _STEP):
        bits, rounded = source[start : start + _STEP], target[start : start + _STEP]
        work = scratch[: len(bits)]
        np.right_shift(bits, 16, out=work)
        work &= 1
        work += bits
        work += 0x7FFF
        rounded[...] = upper[: len(bits)]
        if np.isnan(bits.view(np.float32).max()):
            rounded[np.isnan(bits.view(np.float32))] = 0x7FC0
