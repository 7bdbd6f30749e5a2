"""Calls into `kernel.c`, which pip builds if it finds a C compiler.

Each function has a counterpart in `blockwise.py`, which is used if the kernel is absent.
"""

import ctypes
import logging
from functools import cache
from importlib.util import find_spec

import numpy as np

from unshard.converters.quant.elements import FP4, FP8, INT4, Element
from unshard.converters.tensors.dtypes import BFLOAT16, DType
from unshard.converters.tensors.lazy import Shape
from unshard.converters.tensors.numpy_math import Array, NumpyMath

log = logging.getLogger(__name__)
_ELEMENTS = FP8, FP4, INT4
"""In the order of the kernel's own numbers for them."""
_WIDEST_BLOCK = 1 << 16
"""The kernel adds up the misfits of a block's row in 32 bits."""
_Matrix = ctypes.c_int64 * 5


@cache
def library() -> ctypes.CDLL | None:
    """Return the compiled kernel, or `None` if it was not built."""
    found = find_spec(f"{__package__}._kernel")
    log.debug("The compiled kernel is %s.", found.origin if found else "absent, so numpy computes")
    return ctypes.CDLL(found.origin) if found else None


def takes(dtype: DType, element: Element | None, block: Shape) -> bool:
    """Return whether the kernel is installed, and has a loop for this kind of matrix."""
    known = element is None or any(element is each for each in _ELEMENTS)
    return known and dtype == BFLOAT16 and block[1] <= _WIDEST_BLOCK and library() is not None


def peaks(math: NumpyMath, values: Array, block: Shape) -> Array:
    """Return each block's largest magnitude."""
    shape = tuple(-(-size // step) for size, step in zip(values.shape, block))
    out = math.empty(shape, np.dtype(np.float32))
    _call("peaks", math, values.shape, block, FP8, values, out)
    return out


def misfits(
    math: NumpyMath, values: Array, block: Shape, element: Element, inverses: Array, units: Array
) -> Array:
    """Return each block's sum of squared errors, given the reciprocals of its scales."""
    out = np.zeros(inverses.shape, np.int64)
    _call("misfits", math, values.shape, block, element, values, inverses, units, out)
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
    held = [math.scratch("kernel", 16 * shape[1]), *map(np.ascontiguousarray, arrays)]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in held]
    return int(getattr(library(), f"unshard_{name}")(matrix, *pointers))
