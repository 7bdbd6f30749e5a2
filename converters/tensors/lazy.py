"""Tensors without their data: a record of which box of a tensor lies in which bytes.

Slicing, joining and transposing a `LazyTensor` change only that record. A whole conversion can
therefore be planned, and proven complete, before any value is read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import lcm, prod
from os import PathLike, fspath
from typing import TYPE_CHECKING, NamedTuple, TypeVar, Union

from unshard.arch import UnshardError
from unshard.arch.language.links import Shape as Shape
from unshard.converters.tensors.dtypes import DTYPES, DType

if TYPE_CHECKING:
    from unshard.converters.tensors.computed import Computed

Box = tuple[range, ...]
T = TypeVar("T")


class Blob(NamedTuple):
    """A byte range of a file."""

    path: str
    start: int
    size: int
    crc: int = 0
    """The CRC-32 of the whole range; 0 where the format has none."""


class Held(NamedTuple):
    """A tensor in a running job: the one of this `number` on the ranks of a replica `group`."""

    group: int
    number: int


Store = Union[Blob, Held, "Computed", None]
"""Where a piece's values are. `None` stands for zeros, such as padding."""


class Piece(NamedTuple):
    """One box of a tensor, as a strided view of a store. The offset and strides count elements."""

    box: Box
    store: Store
    offset: int
    strides: Shape

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.box))

    @property
    def slices(self) -> tuple[slice, ...]:
        return slices(self.box)


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A shape, a dtype, and the pieces that fill the tensor. No method reads a value."""

    shape: Shape
    dtype: DType
    pieces: Sequence[Piece]
    """A tuple, or `PackedPieces`, which compares equal to one."""

    @classmethod
    def view(
        cls, store: Store, shape: Shape, dtype: DType, offset: int = 0, strides: Shape | None = None
    ) -> "LazyTensor":
        """Return a tensor that is one strided view of a store, row-major by default."""
        strides = row_major(shape) if strides is None else strides
        piece = Piece(whole_box(shape), store, offset, strides)
        return cls(shape, dtype, (piece,) if all(shape) else ())

    @classmethod
    def in_file(
        cls, path: str | PathLike[str], start: int, shape: Sequence[int], dtype: str
    ) -> "LazyTensor":
        """Return a tensor that is stored row-major and little-endian in a file.

        Args:
            path: The file, on a disk or at a URL.
            start: The byte at which the tensor begins.
            shape: The tensor's shape.
            dtype: torch's name for its type, such as "bfloat16".

        Example:
            embedding = LazyTensor.in_file("rank0.bin", 128, (32000, 4096), "bfloat16")
        """
        name = fspath(path) if isinstance(path, PathLike) else str(path)
        blob = Blob(name, start, prod(shape) * DTYPES[dtype].size)
        return cls.view(blob, tuple(shape), DTYPES[dtype])

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def take(self, axis: int, wanted: range) -> "LazyTensor":
        """Return the indexes `wanted` along one axis."""
        if wanted == range(self.shape[axis]):
            return self
        pieces = []
        for box, store, offset, strides in self.pieces:
            side = box[axis]
            if side.start >= wanted.stop or side.stop <= wanted.start:
                continue
            if common := _common(side, wanted):
                first, step = (
                    (common.start - wanted.start) // wanted.step,
                    common.step // wanted.step,
                )
                pieces.append(
                    Piece(
                        _with(box, axis, range(first, first + len(common) * step, step)),
                        store,
                        offset + (common.start - side.start) // side.step * strides[axis],
                        _with(strides, axis, strides[axis] * (common.step // side.step)),
                    )
                )
        return LazyTensor(_with(self.shape, axis, len(wanted)), self.dtype, tuple(pieces))

    def crop(self, box: Sequence[range]) -> "LazyTensor":
        """Return a box of the tensor. Axes that the box does not name stay whole."""
        tensor = self
        if box == whole_box(self.shape):
            return tensor
        for axis, side in enumerate(box):
            tensor = tensor.take(axis, side)
        return tensor

    def spread(self, axis: int, to: range, length: int) -> "LazyTensor":
        """Place this tensor at the indexes `to` of a longer, unfilled one. `take` undoes this."""
        if to == range(length):
            return self
        pieces = tuple(
            Piece(_with(p.box, axis, to[p.slices[axis]]), p.store, p.offset, p.strides)
            for p in self.pieces
        )
        return LazyTensor(_with(self.shape, axis, length), self.dtype, pieces)

    def at(self, corner: Shape, shape: Shape) -> "LazyTensor":
        """Place this tensor in a larger, unfilled one, with its first element at `corner`."""
        pieces = tuple(
            Piece(
                tuple([range(s.start + by, s.stop + by, s.step) for s, by in zip(box, corner)]),
                store,
                offset,
                strides,
            )
            for box, store, offset, strides in self.pieces
        )
        return LazyTensor(shape, self.dtype, pieces)

    def transposed(self) -> "LazyTensor":
        """Return the tensor with its axes reversed."""
        return self.permuted(range(len(self.shape))[::-1])

    def permuted(self, axes: Sequence[int]) -> "LazyTensor":
        """Return the tensor with its axes in the given order."""

        def moved(items: tuple[T, ...]) -> tuple[T, ...]:
            return tuple([items[axis] for axis in axes])

        pieces = tuple(
            Piece(moved(p.box), p.store, p.offset, moved(p.strides)) for p in self.pieces
        )
        return LazyTensor(moved(self.shape), self.dtype, pieces)

    def unstack(self) -> list["LazyTensor"]:
        """Split the tensor into those along its first axis."""
        found: list[list[Piece]] = [[] for _ in range(self.shape[0])]
        for box, store, offset, strides in self.pieces:
            for step, index in enumerate(box[0]):
                found[index].append(Piece(box[1:], store, offset + step * strides[0], strides[1:]))
        return [LazyTensor(self.shape[1:], self.dtype, tuple(pieces)) for pieces in found]

    def reshaped(self, shape: Shape) -> "LazyTensor":
        """Return the same elements in another shape. Each piece must be stored contiguously."""
        if prod(shape) != prod(self.shape):
            raise UnshardError(f"a tensor of shape {list(self.shape)} is not {list(shape)}.")
        pieces, old, new = [], row_major(self.shape), row_major(shape)
        for piece in self.pieces:
            if piece.shape[1:] != self.shape[1:] or not is_row_major(piece.shape, piece.strides):
                raise UnshardError(f"a tensor of shape {list(self.shape)} is not contiguous.")
            start = piece.box[0].start * old[0] if old else 0
            for box in _run_as_boxes(start, start + prod(piece.shape), shape):
                first = sum(side.start * step for side, step in zip(box, new))
                pieces.append(Piece(box, piece.store, piece.offset + first - start, new))
        return LazyTensor(shape, self.dtype, tuple(pieces))


Tensors = dict[str, LazyTensor]
"""Tensors by name."""
Equal = Callable[[LazyTensor, LazyTensor], bool | None]
"""Tells whether two tensors hold the same bits, or gives `None` if values are not to be read."""


def unread(a: LazyTensor, b: LazyTensor) -> None:
    """Stand in for an `Equal` where no values may be read."""


def main_dtype(tensors: Mapping[str, LazyTensor]) -> DType | None:
    """Return the floating-point type that most of the elements have."""
    elements: Counter[DType] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.castable:
            elements[tensor.dtype] += prod(tensor.shape)
    return max(+elements, key=elements.__getitem__, default=None)


def overlay(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Combine tensors of one shape, each of which fills a different part of it."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if (part.shape, part.dtype) != (first.shape, first.dtype):
            raise UnshardError(
                f"its shards do not fit together: one makes it {first.dtype} {list(first.shape)}, "
                f"another {part.dtype} {list(part.shape)}. They may be from different saves."
            )
    return LazyTensor(first.shape, first.dtype, tuple(p for part in parts for p in part.pieces))


def concat(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    """Join tensors along an axis, as `torch.cat` does, without reading them.

    Args:
        parts: The tensors, which must agree in dtype and in every other axis.
        axis: The axis to join them along.

    Example:
        weight = concat([shard_of_rank_0, shard_of_rank_1], axis=1)
    """
    if any(axis >= len(part.shape) for part in parts):
        raise UnshardError(f"a shard of it has no axis {axis}. The checkpoint is damaged.")
    length, placed, start = sum(part.shape[axis] for part in parts), [], 0
    for part in parts:
        placed.append(part.spread(axis, range(start, start + part.shape[axis]), length))
        start += part.shape[axis]
    return overlay(placed)


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Join tensors along a new first axis."""
    layers = []
    for index, part in enumerate(parts):
        side = range(index, index + 1)
        pieces = tuple(
            Piece((side, *p.box), p.store, p.offset, (0, *p.strides)) for p in part.pieces
        )
        layers.append(LazyTensor((len(parts), *part.shape), part.dtype, pieces))
    return overlay(layers)


def rows(tensor: LazyTensor, ranges: Iterable[range], axis: int = 0) -> LazyTensor:
    """Return the given ranges of rows, joined in order."""
    parts = [tensor.take(axis, wanted) for wanted in ranges]
    return parts[0] if len(parts) == 1 else concat(parts, axis)


def scattered(
    tensor: LazyTensor, ranges: Iterable[range], length: int, axis: int = 0
) -> LazyTensor:
    """Deal a tensor's rows out to ranges of a longer, unfilled tensor. `rows` undoes this."""
    if ranges == (range(length),) and tensor.shape[axis] == length:
        return tensor
    parts, start = [], 0
    for to in ranges:
        parts.append(tensor.take(axis, range(start, start + len(to))).spread(axis, to, length))
        start += len(to)
    return overlay(parts)


def zeros(shape: Shape, dtype: DType) -> LazyTensor:
    """Return a tensor of zeros, which is stored nowhere."""
    return LazyTensor.view(None, shape, dtype)


def with_rows(tensor: LazyTensor, length: int) -> LazyTensor:
    """Return the tensor with `length` rows, by dropping its last rows or appending zeros."""
    if length <= tensor.shape[0]:
        return tensor.take(0, range(length))
    return concat([tensor, zeros((length - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])


def offset_of(tensor: LazyTensor, box: Box) -> int:
    """Return the byte at which a box starts in a row-major copy of the tensor."""
    steps = zip(box, row_major(tensor.shape))
    return tensor.dtype.size * sum(side.start * stride for side, stride in steps)


def slices(box: Box) -> tuple[slice, ...]:
    """Return a box as an index for numpy or torch."""
    return tuple([slice(side.start, side.stop, side.step) for side in box])


@lru_cache(maxsize=1024)
def whole_box(shape: Shape) -> Box:
    """Return the box that covers a shape. A model's many tensors of one shape share it."""
    return tuple(map(range, shape))


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor of this shape."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


@lru_cache(maxsize=1024)
def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Tell whether strides are contiguous. The stride of an axis of length 1 does not matter."""
    return all(n == 1 or got == want for n, got, want in zip(shape, strides, row_major(shape)))


def blocks(shape: Shape, most: int) -> Iterator[Box]:
    """Cut a shape into boxes of up to `most` elements, in row-major order."""
    if not all(shape):
        return
    whole = tuple(map(range, shape))
    if prod(shape) <= most:
        yield whole
    elif (row := prod(shape[1:])) <= most:
        for start in range(0, shape[0], most // row):
            yield (whole[0][start : start + most // row], *whole[1:])
    else:
        for index in whole[0]:
            for rest in blocks(shape[1:], most):
                yield (range(index, index + 1), *rest)


def _run_as_boxes(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """Cover the elements from `start` to `stop`, in row-major order, with a few boxes."""
    if len(shape) < 2:
        yield (range(start, stop),) if shape else ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if whole_rows := 0 if within else (stop - start) // row:
            yield (range(index, index + whole_rows), *map(range, shape[1:]))
            start += whole_rows * row
        else:
            end = min(row, within + stop - start)
            for rest in _run_as_boxes(within, end, shape[1:]):
                yield (range(index, index + 1), *rest)
            start += end - within


def _with(items: tuple[T, ...], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _common(a: range, b: range) -> range:
    """Return the indexes that are in both ranges."""
    low, high = max(a.start, b.start), min(a.stop, b.stop)
    if a.step == b.step == 1:
        return range(low, high)
    step = lcm(a.step, b.step)
    shared = (index for index in range(low, min(high, low + step)) if index in a and index in b)
    return range(next(shared, high), high, step)
