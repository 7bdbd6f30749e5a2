"""Work out which indexes of a DTensor a rank holds, from the placements and its coordinates."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from unshard.converters.tensors.lazy import Box, Shape, row_major

Runs = list[range]
"""The indexes that a rank holds along one axis, in the order in which it stores them."""


class MeshCut(NamedTuple):
    """A `Shard` or `_StridedShard` placement: a mesh axis that cuts a tensor's axis in `parts`."""

    mesh_axis: int
    axis: int
    parts: int
    split_factor: int = 1


@lru_cache(maxsize=1 << 14)
def local_boxes(
    shape: Shape, cuts: tuple[MeshCut, ...], indexes: tuple[int, ...]
) -> tuple[Shape, list[tuple[Box, int]]]:
    """Return the shape of a rank's shard, and its boxes with their offsets in a row-major shard.

    `indexes` has the rank's coordinate on the mesh axis of each cut.
    """
    sides = []
    for axis, size in enumerate(shape):
        runs = [range(size)]
        for cut, index in _in_order([pair for pair in zip(cuts, indexes) if pair[0].axis == axis]):
            sections = (_chunk(runs, cut.split_factor, n) for n in range(cut.split_factor))
            runs = [run for section in sections for run in _chunk(section, cut.parts, index)]
        sides.append(runs)
    local = tuple(sum(map(len, runs)) for runs in sides)
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0))) for runs in sides]
    boxes = []
    for corner in product(*placed):
        offset = sum(start * stride for (_, start), stride in zip(corner, row_major(local)))
        boxes.append((tuple(run for run, _ in corner), offset))
    return local, boxes


def _in_order(cuts: Sequence[tuple[MeshCut, int]]) -> list[tuple[MeshCut, int]]:
    """Put one axis's cuts in the order in which they apply.

    A strided cut has two uses. FSDP2 marks with it a plain cut that comes after those of later
    mesh axes. Otherwise it cuts each section of a fused tensor, such as gate and up, by itself.
    """
    order: list[tuple[MeshCut, int]] = []
    for cut, index in reversed(cuts):
        made = [prod(done.parts for done, _ in order[:n]) for n in range(len(order) + 1)]
        if cut.split_factor in made:
            order.insert(made.index(cut.split_factor), (cut._replace(split_factor=1), index))
        else:
            order.insert(0, (cut, index))
    return order


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """Return one of the parts into which `torch.chunk` cuts the indexes."""
    size = -(-sum(map(len, runs)) // parts)
    start, stop, found = index * size, (index + 1) * size, []
    for run in runs:
        if own := run[max(start, 0) : max(stop, 0)]:
            found.append(own)
        start, stop = start - len(run), stop - len(run)
    return found
