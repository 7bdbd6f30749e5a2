"""Find each parameter in the flat vectors that DeepSpeed ZeRO gives its ranks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod

from unshard.arch import UnshardError
from unshard.converters.findings import about
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece, Shape, concat, row_major

Shapes = Mapping[str, Shape]
"""One group's parameters, in the order in which they were flattened."""
_MIXED = "the files are from different saves. Keep those of one."


def end_to_end(
    shapes: Shapes, paddings: Sequence[int], parts: Sequence[LazyTensor]
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield the parameters of stages 1 and 2, which lie end to end in one vector, cut evenly.

        rank 0 [a a a a b]   rank 1 [b b c c .]

    `paddings` counts the unused elements after each parameter.
    """
    lengths = [part.shape[0] for part in parts]
    needed, unit = sum(map(prod, shapes.values())) + sum(paddings), 2 * len(parts)
    share = -(-needed // unit) * 2
    # Padding at the group's end may be left off, from however many ranks it reaches into.
    least = needed - (paddings[-1] if paddings else 0)
    for rank, length in enumerate(lengths):
        if not min(share, least - rank * share) <= length <= share:
            raise _misfit(rank, length, share)
    whole, start = concat(parts), 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        with about(name):
            yield name, whole.take(0, range(start, start + prod(shape))).reshaped(shape)
        start += prod(shape) + padding


def side_by_side(shapes: Shapes, parts: Sequence[LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
    """Yield the parameters of stage 3, which pads and cuts each parameter on its own.

    rank 0 [a a | b b | c]   rank 1 [a a | b . | c]
    """
    shares = [-(-prod(shape) // len(parts)) for shape in shapes.values()]
    for rank, part in enumerate(parts):
        if part.shape != (sum(shares),):
            raise _misfit(rank, prod(part.shape), sum(shares))
    # Parts of no elements have no piece, and then no parameter has one either.
    runs = [piece for part in parts for piece in part.reshaped(part.shape).pieces]
    if len({part.dtype for part in parts}) > 1:
        raise UnshardError(f"the ranks' parameters differ in dtype, so {_MIXED}")
    start = 0
    for (name, shape), share in zip(shapes.items(), shares):
        strides = row_major(shape)
        pieces = [
            Piece(box, runs[rank].store, runs[rank].offset + start + within, strides)
            for rank, box, within in _boxes(shape, share)
        ]
        yield name, LazyTensor(shape, parts[0].dtype, tuple(pieces))
        start += share


@lru_cache(maxsize=64)
def _boxes(shape: Shape, share: int) -> list[tuple[int, Box, int]]:
    """Return each rank's boxes of a parameter, with their offsets in that rank's share."""
    size = prod(shape)
    runs = (range(start, min(start + share, size)) for start in range(0, size, share or 1))
    flat = LazyTensor((size,), FLOAT32, tuple(Piece((r,), None, r.start, (1,)) for r in runs))
    pieces = flat.reshaped(shape).pieces if size else ()
    return [(piece.offset // share, piece.box, piece.offset % share) for piece in pieces]


def _misfit(rank: int, length: int, share: int) -> UnshardError:
    return UnshardError(
        f"rank {rank} holds {length:,} elements of a group of parameters, but their shapes give it "
        f"{share:,}, so {_MIXED}"
    )
