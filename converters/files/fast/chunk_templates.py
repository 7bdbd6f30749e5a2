"""Locate the values in the many small archives of a distributed checkpoint.

Chunks of one shape and dtype are equal byte for byte, except for their values and checksums. One
chunk is parsed as an archive and becomes a template, and the others are compared with it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files.archive import Archive, edges
from unshard.converters.files.torch_file import TorchFile, unwrapped
from unshard.converters.findings import Problems, about
from unshard.converters.storage.inputs import opened, read_ranges
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Blob, LazyTensor, Shape

Row = tuple[int, int, str, Shape]
"""A chunk's first byte, its size, its key and its corner."""
_AT_ONCE = 256
_TEMPLATES_OF_A_SIZE = 8
_END = 98  # The records that say where the directory is.
_ENTRY = 30  # What follows a checksum in the directory: the member's sizes and place.


class Chunk(NamedTuple):
    """One chunk's storage, and a tensor that has the chunk's shape, dtype and strides."""

    like: LazyTensor
    blob: Blob | None


class _Template(NamedTuple):
    """The bytes around a chunk's values, and where among them its checksum is."""

    like: LazyTensor
    head: bytes
    """The bytes before the values, which include the pickle."""
    size: int
    checksum: int
    entry: bytes
    end: bytes


class Wanted(NamedTuple):
    """The chunks to read from one file."""

    path: StoragePath
    size: int
    """The least size that the file has if it is whole."""
    rows: Sequence[Row]


def _read_edges(wanted: Wanted) -> list[bytes]:
    with opened(wanted.path) as (fd, size):
        if size < wanted.size:
            raise UnshardError(
                f"the file is truncated: it has {size:,} of {wanted.size:,} bytes. Copy it again."
            )
        return read_ranges(
            fd, [span for start, length, _, _ in wanted.rows for span in edges(start, length)]
        )


def read_chunks(files: Iterable[Wanted], problems: Problems) -> Iterator[tuple[Row, Chunk]]:
    """Yield each wanted row with its chunk. Each file's first fault is added to `problems`."""
    batches = (
        Wanted(path, size, rows[first : first + _AT_ONCE])
        for path, size, rows in files
        for first in range(0, len(rows), _AT_ONCE)
    )
    templates: dict[int, list[_Template]] = defaultdict(list)
    failed = set()
    for (path, _, rows), fetch in read_ahead(_read_edges, batches):
        if path not in failed:
            with problems.collecting():
                failed.add(path)
                yield from zip(rows, _chunks(path, rows, iter(fetch()), templates))
                failed.remove(path)


def _chunks(
    path: StoragePath,
    rows: Sequence[Row],
    data: Iterator[bytes],
    templates: dict[int, list[_Template]],
) -> Iterator[Chunk]:
    """Yield the chunk of each row. `data` gives the bytes at the edges of each row in turn."""
    name = str(path)
    for start, size, key, _ in rows:
        head = next(data)
        tail = head if len(head) == size else next(data)
        for like, known, length, at, entry, end in templates[size]:
            if head.startswith(known) and tail.endswith(end) and tail.startswith(entry, at + 4):
                crc = int.from_bytes(tail[at : at + 4], "little")
                yield Chunk(like, Blob(name, start + len(known), length, crc))
                break
        else:
            with opened(path) as (fd, _), about(key):
                archive = Archive(partial(read_ranges, fd), name, start, size, (head, tail))
                chunk, template = _learned(archive, start, head, tail)
            if template:
                templates[size] = [template, *templates[size]][:_TEMPLATES_OF_A_SIZE]
            yield chunk


def _learned(
    archive: Archive, start: int, head: bytes, tail: bytes
) -> tuple[Chunk, _Template | None]:
    """Parse one chunk in full, and return it with a template for its like, if one can be made."""
    file = TorchFile(archive)
    tensor = file.tensor(file.root)
    blob = tensor.pieces[0].store if tensor.pieces else None
    if not isinstance(blob, Blob):
        return Chunk(tensor, None), None
    at = archive.checksum_at(f"data/{unwrapped(file.root)[1][0].args[2]}")
    if -at > len(tail) or not archive.blob("data.pkl").start < blob.start <= start + len(head):
        return Chunk(tensor, blob), None
    entry = tail[at + 4 : at + _ENTRY]
    template = _Template(tensor, head[: blob.start - start], blob.size, at, entry, tail[-_END:])
    return Chunk(tensor, blob), template
