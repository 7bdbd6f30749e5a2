"""The compiled kernel, which pip builds if it finds a C compiler. Without it, numpy computes."""

import ctypes
import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

from numpy.typing import NDArray

log = logging.getLogger(__name__)


@cache
def library() -> ctypes.CDLL | None:
    """Return the compiled kernel, or `None` if it was not built."""
    found = find_spec(f"{__package__}._kernel")
    log.debug("The compiled kernel is %s.", found.origin if found else "absent, so numpy computes")
    return ctypes.CDLL(found.origin) if found else None


def function(name: str) -> Any:
    """Return one of the kernel's functions."""
    return getattr(library(), f"unshard_{name}")


def pointer(array: NDArray[Any]) -> ctypes.c_void_p:
    """Return the address of a contiguous array."""
    return ctypes.c_void_p(array.ctypes.data)


def add(total: NDArray[Any], bits: NDArray[Any], weight: float) -> None:
    """Add `weight` times a block of bfloat16 to `total`."""
    count = ctypes.c_int64(total.size)
    function("add")(count, ctypes.c_float(weight), pointer(bits), pointer(total))


def round_to_bfloat16(values: NDArray[Any], out: NDArray[Any]) -> bool:
    """Fill `out` with the rounded values, and return whether all of those are finite."""
    return bool(function("round")(ctypes.c_int64(values.size), pointer(values), pointer(out)))


def look_up(table: NDArray[Any], indexes: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` with `table[indexes]`. All three arrays have 16-bit elements."""
    count = ctypes.c_int64(indexes.size)
    function("look_up")(count, pointer(table), pointer(indexes), pointer(out))
