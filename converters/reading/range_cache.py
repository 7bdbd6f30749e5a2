"""Fetching all the bytes of several blocks at once, where that beats one piece at a time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import mul

from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.storage.ranges import LONGEST, SLOW_GAP, Range, at_once, merged
from unshard.converters.tensors.computed import Computed, window
from unshard.converters.tensors.lazy import Blob, LazyTensor, Shape
from unshard.converters.tensors.numpy_math import Array

Span = tuple[str, int, int]
"""A file, a start and a size."""
_PAGE = 4096


class Fetched:
    """Stretches of files, read into the buffer `room`. A stretch that does not fit is left out."""

    def __init__(self, files: OpenFiles, spans: Iterable[Span], room: Array) -> None:
        wanted = [span for span in spans if span[2] <= len(room)]
        spans = joined(wanted, SLOW_GAP)
        if sum(size for _, _, size in spans) > len(room):
            spans = joined(wanted, _PAGE)
        self._held: dict[str, tuple[list[int], list[Array]]] = defaultdict(lambda: ([], []))
        reads: list[tuple[str, int, Array]] = []
        for path, start, size in spans:
            if size <= len(room):
                data, room = room[:size], room[size:]
                self._held[path][0].append(start)
                self._held[path][1].append(data)
                cuts = range(0, size, LONGEST)
                reads += ((path, start + at, data[at : at + LONGEST]) for at in cuts)
        if reads and files.is_slow(reads[0][0]):
            at_once(lambda read: files.read_into(*read), reads)
        else:
            for read in reads:
                files.read_into(*read)

    def get(self, path: str, start: int, size: int) -> Array | None:
        """Return the bytes from `start` on, if at least `size` of them were fetched."""
        starts, parts = self._held[path]
        if (index := bisect_right(starts, start) - 1) < 0:
            return None
        data = parts[index][start - starts[index] :]
        return data if len(data) >= size else None


def reach(shape: Shape, strides: Shape) -> int:
    """Count the stored elements from a view's first to its last."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


def spans_of(tensor: LazyTensor) -> Iterator[Span]:
    """Yield each stretch of a file that a tensor is made from."""
    width = tensor.dtype.size
    for piece in tensor.pieces:
        if isinstance(store := piece.store, Blob):
            size = reach(piece.shape, piece.strides) * width
            yield store.path, store.start + piece.offset * width, size
        elif isinstance(store, Computed):
            for each in store.inputs(window(piece)[0]):
                yield from spans_of(each)


def joined(spans: Iterable[Span], gap: int) -> list[Span]:
    """Join the stretches of each file that are at most `gap` bytes apart."""
    by_file: dict[str, list[Range]] = defaultdict(list)
    for path, start, size in spans:
        by_file[path].append((start, size))
    return [(path, *span) for path, ranges in by_file.items() for span in merged(ranges, gap)]


def overlap(a: Span, b: Span) -> bool:
    """Tell whether two stretches share a byte."""
    return a[0] == b[0] and a[1] < b[1] + b[2] and b[1] < a[1] + a[2]
