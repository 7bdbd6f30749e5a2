"""Read the zip container of `torch.save` lazily: each member is a byte range of the file.

Python's `zipfile` gives no byte offsets, and reads every member's header to find its data.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.pickles import check_size
from unshard.converters.tensors.lazy import Blob

Span = tuple[int, int]
"""The start and the length of a range of bytes."""
ReadRanges = Callable[[Sequence[Span]], Sequence[bytes]]

MOST_DIRECTORY_BYTES = 64 << 20
MOST_MEMBERS = 400_000
EDGE = 1536
"""The headers of a distributed checkpoint's chunk lie within this many bytes of its two ends."""
_END = struct.Struct("<4s6xHII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_USUAL_EXTRAS = 112
_SAMPLES = 8
_WIDE = 0xFFFFFFFF
_CONTENTS = b"data.pkl", b"byteorder"
_DAMAGED = "its zip structure is damaged. Copy it again, or use another save."
_COMPRESSED = "it was compressed after saving. Load it and `torch.save` it again."


def edges(start: int, size: int) -> list[Span]:
    """Return the ranges at an archive's two ends, which are read first."""
    return [(start, size)] if size <= 4 * EDGE else [(start, EDGE), (start + size - EDGE, EDGE)]


class Archive:
    """The zip archive in bytes `start` to `start + size` of a file.

    The constructor does all the reading, so the file may be closed afterwards. `held` is the bytes
    of the archive's `edges`, if the caller has read them already.
    """

    def __init__(
        self, read: ReadRanges, path: str, start: int, size: int, held: Sequence[bytes] = ()
    ) -> None:
        self._read_ranges, self._path, self._start, self._size = read, path, start, size
        held = held or read(edges(start, size))
        self._head, self._tail = held[0], held[-1]
        if not self._head.startswith(b"PK\x03\x04"):
            raise UnshardError(_not_zip(self._head))
        self._members: dict[bytes, tuple[int, int, int]] = {}
        self._faults: dict[bytes, str] = {}
        try:
            self._headers = self._directory()
            self._check_headers()
        except struct.error:
            raise UnshardError(_DAMAGED) from None
        wanted = [name for name in _CONTENTS if name in self._members and name not in self._faults]
        spans = [(start, length) for start, length, _ in self.locate(wanted)]
        check_size(sum(size for _, size in spans))
        self._contents = dict(zip(wanted, self._read(spans)))

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._members

    @property
    def folder(self) -> str:
        """The top folder of the members, which torch names after the file."""
        name = self._headers[b"data.pkl"][1]
        return name.partition(b"/")[0].decode(errors="replace")

    def checksum_at(self, name: str) -> int:
        """Return where the directory holds a member's checksum, counted from the archive's end."""
        return self._headers[name.encode()][2] - self._size

    def blob(self, name: str) -> Blob:
        """Return a member's byte range in the file, with its checksum."""
        ((at, size, crc),) = self.locate([name.encode()])
        return Blob(self._path, self._start + at, size, crc)

    def locate(self, names: Sequence[bytes]) -> list[tuple[int, int, int]]:
        """Return each member's first byte in the archive, its size and its checksum."""
        if self._faults and (faulty := self._faults.keys() & names):
            raise UnshardError(self._faults[min(faulty)])
        try:
            return list(map(self._members.__getitem__, names))
        except KeyError as error:
            shown = error.args[0][:80].decode(errors="replace")
            raise UnshardError(f"its archive has no member {shown!r}. Copy it again.") from None

    def read(self, name: str) -> bytes:
        """Return the bytes of `data.pkl` or of `byteorder`, checked against their checksum."""
        crc, data = self.blob(name).crc, self._contents[name.encode()]
        if crc and zlib.crc32(data) != crc:
            raise UnshardError(f"its {name} fails its checksum. Copy it again.")
        return data

    def _read(self, spans: Sequence[Span]) -> list[bytes]:
        """Return these ranges of the archive, reading only those that lie outside its edges."""
        found: dict[Span, bytes] = {}
        for at, size in spans:
            if at < 0 or at + size > self._size:
                raise UnshardError(_DAMAGED)
            if at + size <= len(self._head):
                found[at, size] = self._head[at : at + size]
            elif (offset := at - (self._size - len(self._tail))) >= 0:
                found[at, size] = self._tail[offset : offset + size]
        if far := [span for span in spans if span not in found]:
            found |= zip(far, self._read_ranges([(self._start + at, size) for at, size in far]))
        return [found[span] for span in spans]

    def _unpack(self, layout: struct.Struct, at: int) -> tuple[Any, ...]:
        return layout.unpack(self._read([(at, layout.size)])[0])

    def _directory(self) -> dict[bytes, tuple[int, bytes, int]]:
        """Read the directory, and place each member's data where torch would have written it.

        Returns, for each member, its header's offset, its full name and its checksum's offset.
        """
        end = self._size - _END.size
        magic, count, size, first = self._unpack(_END, end)
        if magic != b"PK\x05\x06":
            raise UnshardError("the file is truncated. Copy it again, or use another save.")
        magic, wide = self._unpack(_LOCATOR, end - _LOCATOR.size)
        if magic == b"PK\x06\x07":
            magic, count, size, first = self._unpack(_END64, wide)
            if magic != b"PK\x06\x06":
                raise UnshardError(_DAMAGED)
        if count > MOST_MEMBERS or size > MOST_DIRECTORY_BYTES:
            raise UnshardError(
                f"its zip directory claims {count:,} members in {size:,} bytes; the limits are "
                f"{MOST_MEMBERS:,} and {MOST_DIRECTORY_BYTES:,}. If it is damaged, copy it again."
            )
        (data,), at, headers = self._read([(first, size)]), 0, {}
        members, unpack, follows = self._members, _CENTRAL.unpack_from, 0
        self._as_torch_writes = True
        for _ in range(count):
            magic, method, crc, packed, size, n, extra, note, header = unpack(data, at)
            checksum, at = first + at + 16, at + 46 + n
            # `before` and `after` are the bytes that torch writes around the member's data.
            name, before, after = data[at - n : at], 34 + n, 16
            if size == _WIDE or header == _WIDE or packed == _WIDE:
                before += 4 + (16 if size == _WIDE else 0) + (8 if header == _WIDE else 0)
                size, packed, header = _widened((size, packed, header), data[at : at + extra])
                after = 24
            at += extra + note
            short = name.partition(b"/")[2]
            if magic != b"PK\x01\x02" or short in members or (packed != size and not method):
                raise UnshardError(_DAMAGED)
            if method:
                self._faults[short] = _COMPRESSED
            if header != follows:
                self._as_torch_writes = False
            # torch pads each header to 64 bytes, and puts a descriptor after the data.
            start = (header + before + 63) & -64
            members[short], headers[short] = (start, size, crc), (header, name, checksum)
            follows = start + size + after if size else start
        self._as_torch_writes &= follows == first <= self._size
        return headers

    def _check_headers(self) -> None:
        """Confirm where the members' data start, and correct any that are elsewhere.

        Only a member's own header says where its data start, and each header costs a read. If
        torch's layout accounts for every byte of the archive, a few headers are enough.
        """
        names = [name for name in self._members if name not in self._faults]
        if self._as_torch_writes and len(names) > _SAMPLES:
            step = (len(names) - 1) / (_SAMPLES - 1)
            sample = [names[round(number * step)] for number in range(_SAMPLES)]
            if self._starts(sample) == [self._members[name][0] for name in sample]:
                return
        for name, start in zip(names, self._starts(names)):
            _, size, crc = self._members[name]
            if start is None or start + size > self._size:
                self._faults[name] = _DAMAGED
            else:
                self._members[name] = start, size, crc

    def _starts(self, names: Iterable[bytes]) -> list[int | None]:
        """Return where each member's header says its data start, or `None` for a damaged one."""
        found = map(self._headers.__getitem__, names)
        headers = [(min(at, self._size), name) for at, name, _ in found]
        sizes = (_LOCAL.size + len(name) + _USUAL_EXTRAS for _, name in headers)
        spans = [(at, min(size, self._size - at)) for (at, _), size in zip(headers, sizes)]
        return [self._start_of(*header, data) for header, data in zip(headers, self._read(spans))]

    def _start_of(self, at: int, name: bytes, data: bytes) -> int | None:
        with suppress(struct.error, UnshardError):
            magic, name_size, extra_size = _LOCAL.unpack_from(data)
            done = _LOCAL.size + name_size
            if magic != b"PK\x03\x04" or data[_LOCAL.size : done] != name:
                return None
            end = done + extra_size
            data = data if end <= len(data) else self._read([(at, end)])[0]
            # torch pads with an extra field that repeats its own length, which guards the offset.
            lost = not extra_size and (at + end) % 64 and data[end : end + 2] == b"FB"
            while done + 4 <= end:
                done += 4 + int.from_bytes(data[done + 2 : done + 4], "little")
            return at + end if done == end and not lost else None
        return None


def _widened(numbers: tuple[int, ...], extras: bytes) -> list[int]:
    """Replace the numbers that overflow 32 bits by their values in the zip64 extra field."""
    at = 0
    while (field := struct.unpack_from("<HH", extras, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_WIDE)}Q", extras, at + 4))
    return [next(wide) if number == _WIDE else number for number in numbers]


def _not_zip(head: bytes) -> str:
    """Explain why a file that starts with these bytes cannot be read."""
    if not head:
        return "the file is empty: the save did not finish. Use another save."
    if head[:1] == b"\x80" and b"\x8a\x0a" in head[:13]:
        return "it is in torch's format from before 1.6. Load it and `torch.save` it again."
    return "this is not what `torch.save` writes, or it is damaged. Copy it again."
