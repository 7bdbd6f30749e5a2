"""Dividing a model's tensors among safetensors files."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from unshard.arch import UnshardError
from unshard.converters.files.safetensors import make_header
from unshard.converters.tensors.computed import Computed
from unshard.converters.tensors.lazy import LazyTensor

Named = tuple[str, LazyTensor]
Write = Callable[[bytes | memoryview, int], None]
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_LAG = 16 << 20
_MOST_TENSORS = 200_000  # Keeps a header well under the format's 100 MB.
_HEADER, _ENTRY = 104, 90  # The most that a header takes, and a tensor besides its name and shape.


@dataclass(frozen=True)
class OutputFile:
    """A file of tensors: a header, and then each tensor's bytes in order."""

    name: str
    """The file's path inside the output folder."""
    tensors: Sequence[Named]

    @cached_property
    def header(self) -> bytes:
        return make_header([(name, tensor.dtype, tensor.shape) for name, tensor in self.tensors])

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for _, tensor in self.tensors)

    def put(self, write: Write, block: bytes | memoryview, start: int) -> None:
        """Write one block of a tensor at its offset. A format with checksums overrides this."""
        write(block, start)

    def placed(self) -> Iterator[tuple[str, LazyTensor, int]]:
        """Yield each tensor with its name and the byte that it starts at."""
        start = len(self.header)
        for name, tensor in self.tensors:
            yield name, tensor, start
            start += tensor.nbytes


def parse_size(size: int | str) -> int:
    """Return a size in bytes, given as a number or as text such as `2GB` or `500MiB`."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    count = found and int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])
    if not count:
        raise UnshardError(f"{size!r} is not a size. Give bytes, or a size such as 2GB or 500MiB.")
    return count


def one_file(name: str, tensors: Sequence[Named]) -> OutputFile:
    """Lay tensors out in a single file."""
    order = _with_by_products_late(tensors)
    starts = accumulate((tensor.nbytes for _, tensor in order), initial=0)
    if any(start % tensor.dtype.size for start, (_, tensor) in zip(starts, order)):
        order = _widest_first(tensors)
    return OutputFile(name, order)


def _widest_first(tensors: Iterable[Named]) -> list[Named]:
    """Sort tensors so that each starts at a multiple of its element's size."""
    return sorted(tensors, key=lambda named: -named[1].dtype.size)


def _with_by_products_late(tensors: Sequence[Named]) -> list[Named]:
    """Put each matrix's scales a little after its codes, whose computation leaves them behind.

    The weights are then read only once. The lag lets other threads finish the codes first.
    """
    following = {name: then for (name, _), then in pairwise(tensors) if _is_by_product(then[1])}
    late = {name for name, _ in following.values()}
    order, end = [], 0
    waiting: deque[tuple[int, Named]] = deque()
    for name, tensor in _widest_first(named for named in tensors if named[0] not in late):
        order.append((name, tensor))
        end += tensor.nbytes
        while name in following:
            waiting.append((end + _LAG, following[name]))
            name = following[name][0]
        while waiting and waiting[0][0] <= end:
            order.append(waiting.popleft()[1])
    return order + [named for _, named in waiting]


def _is_by_product(tensor: LazyTensor) -> bool:
    store = tensor.pieces[0].store if tensor.pieces else None
    return isinstance(store, Computed) and store.is_by_product


def model_files(tensors: Sequence[Named], most: int) -> list[OutputFile]:
    """Lay tensors out in as few files of at most `most` bytes as possible.

    The files get even sizes, so that the threads or ranks that write them finish together.
    """
    sizes = [t.nbytes + len(ascii(name)) + len(str(t.shape)) + _ENTRY for name, t in tensors]
    most = max(most - _HEADER, 1)
    count = len(_starts(sizes, most))
    low, high = min(sum(sizes) // count, most), most
    while high - low > high // 100:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_starts(sizes, middle)) <= count else (middle + 1, high)
    starts = _starts(sizes, high)
    if len(starts) == 1:
        return [one_file("model.safetensors", tensors)]
    return [
        one_file(f"model-{number:05}-of-{len(starts):05}.safetensors", tensors[start:end])
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(tensors)]), 1)
    ]


def _starts(sizes: Sequence[int], most: int) -> list[int]:
    """Return the index of each file's first tensor, if files are filled up to `most` bytes."""
    starts, filled = [0], 0
    for index, size in enumerate(sizes):
        if (filled and filled + size > most) or index - starts[-1] >= _MOST_TENSORS:
            starts.append(index)
            filled = 0
        filled += size
    return starts
