"""Casts between floating types, rounding as torch does."""

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from unshard.converters.files.reader import Array, Reader

_INFINITY = {BFLOAT16: 0x7F80, FLOAT16: 0x7C00}
_STEP = 1 << 16  # Elements that stay in a core's own cache through several passes.


def overflow(name: str, dtype: DType) -> UnshardError:
    return UnshardError(
        f"{name} holds a finite value that overflows to inf in {dtype}. "
        "Use a dtype with more range: bfloat16, float32, or keep."
    )


def widen(values: Array, reader: Reader, purpose: str | None = None) -> Array:
    """The values in fp32: themselves, or in the reader's buffer `purpose`, or in a new array."""
    if values.dtype == np.float32:
        return values
    wide = FLOAT32.numpy
    out = reader.buffer(purpose, values.shape, wide) if purpose else np.empty(values.shape, wide)
    if values.dtype == BFLOAT16.numpy:
        np.left_shift(values.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        with np.errstate(all="ignore"):
            out[...] = values
    return out


def cast(values: Array, dtype: DType, reader: Reader, name: str) -> Array:
    if values.dtype == dtype.numpy:
        return values
    # torch takes doubles through fp32 too.
    wide = widen(values, reader, "wide")
    out = wide if dtype == FLOAT32 else reader.buffer("cast", values.shape, dtype.numpy)
    if dtype == BFLOAT16 and _round_to_bfloat16(wide, out, reader) and values.itemsize <= 4:
        return out
    with np.errstate(all="ignore"):
        if out is not wide:
            out[...] = wide
        if not all_finite(out, dtype) and (np.isinf(out) & np.isfinite(values)).any():
            raise overflow(name, dtype)
    return out


def all_finite(values: Array, dtype: DType) -> bool:
    if dtype not in _INFINITY:
        return bool(np.isfinite(values).all())
    # For 16-bit floats, one integer maximum for each sign is much quicker.
    limit, bits = _INFINITY[dtype], values.view(np.uint16)
    return bool(bits.max() < 0x8000 + limit and bits.view(np.int16).max() < limit)


def _round_to_bfloat16(wide: Array, out: Array, reader: Reader) -> bool:
    """Rounds to nearest even in integer arithmetic, which is twice as fast as ml_dtypes.

    False if a value is NaN or rounds to inf, for which this does not hold.
    """
    source, target = wide.reshape(-1).view(np.uint32), out.reshape(-1).view(np.uint16)
    scratch = reader.buffer("rounding", (_STEP + 1,), np.dtype(np.uint32))
    # Seen two bytes later, each number has its upper half where a narrowing copy keeps it.
    upper = scratch.view(np.uint8)[2:-2].view(np.uint32)
    for start in range(0, len(source), _STEP):
        bits = source[start : start + _STEP]
        if bits.max() >= 0xFF7F8000 or bits.view(np.int32).max() >= 0x7F7F8000:
            return False
        work = scratch[: len(bits)]
        np.right_shift(bits, 16, out=work)
        work &= 1
        work += bits
        work += 0x7FFF
        target[start : start + _STEP] = upper[: len(bits)]
    return True
