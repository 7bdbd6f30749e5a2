"""Where DeepSpeed ZeRO puts each parameter in its ranks' flat vectors."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from unshard.arch import UnshardError
from unshard.converters.findings import about
from unshard.converters.tensors.lazy import LazyTensor, Shape, concat

Shapes = Mapping[str, Shape]
"""One group's parameters, in the order that they were flattened in."""


def end_to_end(
    shapes: Shapes, paddings: Sequence[int], parts: Sequence[LazyTensor]
) -> Iterator[tuple[str, LazyTensor]]:
    """Stages 1 and 2: one vector for the group, cut evenly. `paddings` follow each parameter."""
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
    """Stage 3: each parameter is padded and cut on its own, and each rank lines up its shares."""
    shares = [-(-prod(shape) // len(parts)) for shape in shapes.values()]
    for rank, part in enumerate(parts):
        if part.shape != (sum(shares),):
            raise _misfit(rank, prod(part.shape), sum(shares))
    start = 0
    for (name, shape), share in zip(shapes.items(), shares):
        with about(name):
            padded = concat([part.take(0, range(start, start + share)) for part in parts])
            yield name, padded.take(0, range(prod(shape))).reshaped(shape)
        start += share


def _misfit(rank: int, length: int, share: int) -> UnshardError:
    return UnshardError(
        f"rank {rank} holds {length:,} elements of a group of parameters, but their shapes give it "
        f"{share:,}. The files are from different saves; keep those of one."
    )
