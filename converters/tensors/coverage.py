"""Proving that the parts of a tensor fill it exactly once."""

from collections import Counter
from functools import lru_cache
from itertools import pairwise, product
from math import prod

from unshard.converters.tensors.lazy import LazyTensor


def tiling_fault(tensor: LazyTensor) -> str | None:
    """Describe the holes or overlaps among a stored tensor's pieces, if there are any.

    A sum of boxes is determined by the signed count of their corners. The pieces therefore cover
    each element once if and only if their corners cancel the whole's, which takes linear time to
    check.
    """
    whole = tuple(map(range, tensor.shape))
    boxes = [piece.box for piece in tensor.pieces]
    if boxes == [whole] or not (boxes or all(whole)):
        return None
    cut = [axis for axis, side in enumerate(whole) if any(box[axis] != side for box in boxes)]
    signs = [prod(corner) for corner in product((1, -1), repeat=len(cut))]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in (*((1, box) for box in boxes), (-1, whole)):
        ends = [(box[axis].start, box[axis].stop) for axis in cut]
        for sign, corner in zip(signs, product(*ends)):
            corners[corner] += weight * sign
    if not any(corners.values()):
        return None
    held, size = sum(prod(map(len, box)) for box in boxes), prod(tensor.shape)
    if held < size:
        return f"its chunks leave holes (they hold {held:,} of {size:,} elements)"
    return "its chunks overlap" if held > size else "its chunks overlap and leave holes"


@lru_cache(maxsize=256)
def rows_tile(ranges: tuple[range, ...], length: int) -> bool:
    """Tell whether `ranges`, which may have steps, hold each of `length` rows once."""
    ranges = tuple(rows for rows in ranges if rows)
    if sum(map(len, ranges)) != length:
        return False
    if any(rows.step < 1 or rows.start < 0 or rows[-1] >= length for rows in ranges):
        return False
    if any(rows.step > 1 for rows in ranges):
        return len(set().union(*ranges)) == length
    ordered = sorted(ranges, key=lambda rows: rows.start)
    return all(a.stop == b.start for a, b in pairwise(ordered))
