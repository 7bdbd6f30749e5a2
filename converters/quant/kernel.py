"""Calls into `kernel.c`, the compiled kernel's loops for quantising.

Each function has a counterpart in `blockwise.py`, which is used if the kernel is absent.
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from unshard.converters.quant.elements import FP4, FP8, INT4, Element
from unshard.converters.tensors import compiled
from unshard.converters.tensors.dtypes import BFLOAT16, E4M3, E8M0, FLOAT32, DType
from unshard.converters.tensors.lazy import Shape
from unshard.converters.tensors.numpy_math import Array, NumpyMath

_ELEMENTS, SCALE_DTYPES = (FP8, FP4, INT4), (FLOAT32, BFLOAT16, E4M3, E8M0)
"""Both are in the order of the kernel's own numbers for them."""
_WIDEST_BLOCK = 1 << 16
"""The kernel adds up the misfits of a block's row in 32 bits."""
_Matrix = ctypes.c_int64 * 5


def takes(dtype: DType, element: Element | None, block: Shape) -> bool:
    """Return whether the kernel is installed, and has a loop for this kind of matrix."""
    known = element is None or any(element is each for each in _ELEMENTS)
    return (
        known and dtype == BFLOAT16 and block[1] <= _WIDEST_BLOCK and compiled.library() is not None
    )


def peaks(math: NumpyMath, values: Array, block: Shape) -> Array:
    """Return each block's largest magnitude."""
    shape = tuple(-(-size // step) for size, step in zip(values.shape, block))
    out = math.empty(shape, np.dtype(np.float32))
    _call("peaks", math, values.shape, block, FP8, values, out)
    return out


def scales(math: NumpyMath, peaks: Array, numbers: Sequence[float], dtype: DType) -> Array:
    """Return the blocks' scales. `numbers` are the divisor, the factor and the two bounds."""
    peaks = np.ascontiguousarray(peaks)
    out, given = math.empty(peaks.shape, peaks.dtype), (ctypes.c_float * 4)(*numbers)
    count, kind = ctypes.c_int64(peaks.size), SCALE_DTYPES.index(dtype)
    compiled.function("scales")(count, kind, given, compiled.pointer(peaks), compiled.pointer(out))
    return out


def misfits(
    math: NumpyMath, values: Array, block: Shape, element: Element, scales: Array, peaks: Array
) -> Array:
    """Return each block's sum of squared errors under these scales."""
    out = math.empty(scales.shape, np.dtype(np.int64))
    _call("misfits", math, values.shape, block, element, values, scales, peaks, out)
    return out


def encode(
    math: NumpyMath, values: Array, block: Shape, element: Element, scales: Array
) -> tuple[Array, float, float]:
    """Return the codes as bytes, the squared error and the squared norm."""
    rows, columns = values.shape
    out, sums = math.empty((rows, columns * element.bits // 8), np.dtype(np.uint8)), np.zeros(2)
    _call("encode", math, values.shape, block, element, values, scales, out, sums)
    return out, float(sums[0]), float(sums[1])


def decode(
    math: NumpyMath, codes: Array, block: Shape, element: Element, scales: Array
) -> Array | None:
    """Return the bits of the values in bfloat16, or `None` if any value is not finite."""
    out = math.empty((len(codes), codes.shape[1] * 8 // element.bits), BFLOAT16.bits)
    return out if _call("decode", math, out.shape, block, element, codes, scales, out) else None


def _call(
    name: str, math: NumpyMath, shape: Shape, block: Shape, element: Element, *arrays: Array
) -> int:
    matrix = _Matrix(*shape, *block, _ELEMENTS.index(element))
    held = [math.scratch("kernel", 24 * shape[1]), *map(np.ascontiguousarray, arrays)]
    return int(compiled.function(name)(matrix, *map(compiled.pointer, held)))
