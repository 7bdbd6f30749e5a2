"""FP8 blocks that begin anew within a matrix, as in the releases of MiMo-V2.

Those models were quantised while their attention was cut over several ranks, so each rank's chunk
of rows has a grid of its own. A rank held its keys and values as one matrix. If its keys end within
a block, that block goes on into its values, which SGLang and vLLM also assume:

    rows of one chunk   k: 128     | k: 64   v: 64 | v: 64
    scales              k's first  | k's second    | v's only one
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from unshard.converters.quant.blockwise import grid
from unshard.converters.reading.reader import Reader
from unshard.converters.tensors.lazy import LazyTensor, Shape, concat

_LARGEST_CODE = 0x7E


def chunked(
    stored: dict[str, tuple[LazyTensor, LazyTensor]], block: Shape, count: int
) -> list[list[str]]:
    """Return the matrices that have a grid for each of `count` chunks, those of one grid together.

    `stored` has the codes and scales of each matrix.
    """
    found = []
    for name, (codes, scales) in stored.items():
        if len(codes.shape) != 2 or scales.shape == grid(codes.shape, block):
            continue
        if not _has_grids([stored[name]], block, count):
            continue
        values = name.replace(".k_proj.", ".v_proj.")
        joint = values != name and values in stored
        joint = joint and _has_grids([stored[name], stored[values]], block, count)
        if joint and _fills_last_block(codes, stored[values][0], block, count):
            found.append([name, values])
        else:
            found.append([name])
    return found


def _has_grids(parts: list[tuple[LazyTensor, LazyTensor]], block: Shape, count: int) -> bool:
    """Return whether the parts' scales make one grid for each chunk of the parts' codes."""
    if any(len(each.shape) != 2 or each.shape[0] % count for part in parts for each in part):
        return False
    rows, scale_rows = (sum(part[side].shape[0] for part in parts) // count for side in (0, 1))
    return all(
        grid((rows, codes.shape[1]), block) == (scale_rows, scales.shape[1])
        for codes, scales in parts
    )


def _fills_last_block(keys: LazyTensor, values: LazyTensor, block: Shape, count: int) -> bool:
    """Return whether the last rows of a chunk of values were quantised as blocks of their own.

    No shape shows whether values share a block with the keys, and tools that quantise each matrix
    alone give the same shapes. The codes do show it, since each block has the largest code.
    """
    end = values.shape[0] // count
    last = (keys.shape[0] // count + end) % block[0] or block[0]
    with Reader() as reader:
        sizes = reader.block(values.take(0, range(max(end - last, 0), end))) & 0x7F
    peaks = np.maximum.reduceat(sizes.max(axis=0), range(0, values.shape[1], block[1]))
    return bool((peaks == _LARGEST_CODE).all())


def in_chunks(tensors: Sequence[LazyTensor], count: int) -> Iterator[LazyTensor]:
    """Yield each chunk: the same share of each tensor's rows, joined."""
    for index in range(count):
        sizes = (tensor.shape[0] // count for tensor in tensors)
        yield concat([t.take(0, range(index * n, (index + 1) * n)) for t, n in zip(tensors, sizes)])


def from_chunks(chunks: Sequence[LazyTensor], like: Sequence[LazyTensor]) -> list[LazyTensor]:
    """Undo `in_chunks`, giving tensors with as many rows as those in `like`."""
    ends = accumulate((tensor.shape[0] // len(chunks) for tensor in like), initial=0)
    return [concat([chunk.take(0, range(*rows)) for chunk in chunks]) for rows in pairwise(ends)]
