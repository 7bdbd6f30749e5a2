"""Planning reads that put a file's bytes straight into place, with no second copy."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, Shape, is_row_major

_LEAST_ROW = 1024
"""In bytes. numpy puts shorter rows in place faster than the system does."""
_MOST_ROWS = 1024
"""The most buffers that one `preadv` can fill (IOV_MAX)."""


class Rows(NamedTuple):
    """Where in a block a stretch of a file goes: `width` bytes at each of `starts`."""

    starts: range
    width: int


DirectRead = tuple[Blob, int, Rows]
"""A stored tensor, the byte of its file at which a read starts, and where those bytes go."""


def direct_reads(block: LazyTensor) -> list[DirectRead] | None:
    """Return the reads that fill a block, or `None` if it needs arithmetic or reordering."""
    found, size = [], block.dtype.size
    for box, store, offset, strides in block.pieces:
        if not isinstance(store, Blob) or not (rows := _rows(block.shape, box, strides, size)):
            return None
        found.append((store, store.start + offset * size, rows))
    return found


@lru_cache(maxsize=1024)
def _rows(shape: Shape, box: Box, strides: Shape, size: int) -> Rows | None:
    cut = [axis for axis, side in enumerate(box) if side != range(shape[axis])]
    if len(cut) > 1 or not is_row_major(tuple(map(len, box)), strides):
        return None
    whole = prod(shape) * size
    if not cut:
        return Rows(range(1), whole)
    side, inner = box[cut[0]], prod(shape[cut[0] + 1 :]) * size
    if side.step != 1:
        return None
    rows = Rows(range(side.start * inner, whole, shape[cut[0]] * inner), len(side) * inner)
    count = len(rows.starts)
    return rows if count == 1 or (rows.width >= _LEAST_ROW and count <= _MOST_ROWS) else None
