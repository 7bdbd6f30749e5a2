"""The pieces of a tensor that is split over hundreds of ranks, stored in 12 bytes each."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, overload

from unshard.converters.tensors.computed import stored_pieces
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, Piece, Shape


class Pattern(NamedTuple):
    """What all tensors of one shape and placement have in common, with an entry for each rank."""

    boxes: Sequence[Box]
    paths: Sequence[str]
    sizes: Sequence[int]
    offsets: Sequence[int]
    strides: Sequence[Shape]

    @classmethod
    def of(cls, pieces: Sequence[Any]) -> "Pattern":
        """Take the pattern from one tensor's pieces."""
        rows = [(box, b.path, b.size, offset, strides) for box, b, offset, strides in pieces]
        return cls(*zip(*rows))


class PackedPieces(Sequence[Piece]):
    """A sequence of pieces that makes each one only when it is asked for."""

    __slots__ = ("_crcs", "_pattern", "_starts")

    def __init__(self, pattern: Pattern, starts: "array[int]", crcs: "array[int]") -> None:
        self._pattern, self._starts, self._crcs = pattern, starts, crcs

    @property
    def paths(self) -> Sequence[str]:
        return self._pattern.paths

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Piece]:
        boxes, paths, sizes, offsets, strides = self._pattern
        new: Any = tuple.__new__  # Several times as fast as a named tuple's own constructor.
        blobs = map(new, repeat(Blob), zip(paths, self._starts, sizes, self._crcs))
        return map(new, repeat(Piece), zip(boxes, blobs, offsets, strides))

    @overload
    def __getitem__(self, index: int) -> Piece: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Piece, ...]: ...
    def __getitem__(self, index: int | slice) -> Piece | tuple[Piece, ...]:
        if isinstance(index, slice):
            return tuple([self[each] for each in range(len(self))[index]])
        boxes, paths, sizes, offsets, strides = self._pattern
        blob = Blob(paths[index], self._starts[index], sizes[index], self._crcs[index])
        return Piece(boxes[index], blob, offsets[index], strides[index])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, PackedPieces | tuple) and tuple(self) == tuple(other)
        )

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def files_of(tensors: Iterable[LazyTensor]) -> set[str]:
    """Return the files that hold the tensors, without unpacking any `PackedPieces`."""
    found: set[str] = set()
    for tensor in tensors:
        if isinstance(tensor.pieces, PackedPieces):
            found.update(tensor.pieces.paths)
        else:
            found.update(p.store.path for p in stored_pieces(tensor) if isinstance(p.store, Blob))
    return found
