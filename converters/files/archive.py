"""The zip container of `torch.save`, read lazily: a member is a byte range of the file."""

import struct
import zlib
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files.disk import read_at
from unshard.converters.files.pickles import MOST_ITEMS, check_size
from unshard.converters.tensors.lazy import Blob

MOST_DIRECTORY_BYTES = 256 << 20
_END = struct.Struct("<4s6xHII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_EDGE = 1536  # A checkpoint chunk's headers lie within this much of its two ends.
_WIDE = 0xFFFFFFFF
_DAMAGED = "its zip structure is damaged. Copy it again, or use another save."


class _Member(NamedTuple):
    name: bytes
    header: int
    size: int
    crc: int
    compressed: bool


class Archive:
    """The archive in bytes `start` to `start + size` of an open file."""

    def __init__(self, fd: int, path: str, start: int, size: int) -> None:
        self._fd, self._path, self._start, self._size = fd, path, start, size
        self._head = read_at(fd, start, size if size <= 4 * _EDGE else _EDGE)
        if not self._head.startswith(b"PK\x03\x04"):
            raise UnshardError(_not_zip(self._head))
        self._tail = b"" if size <= 4 * _EDGE else read_at(fd, start + size - _EDGE, _EDGE)
        try:
            self._members = self._directory()
        except struct.error:
            raise UnshardError(_DAMAGED) from None

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._members

    def blob(self, name: str) -> Blob:
        member = self._members.get(name.encode())
        if member is None:
            raise UnshardError(f"its archive has no member {name[:80]!r}. Copy it again.")
        if member.compressed:
            raise UnshardError("it was compressed after saving. Load it and `torch.save` it again.")
        header = self._read(member.header, _LOCAL.size + len(member.name))
        magic, name_size, extra_size = _LOCAL.unpack_from(header)
        at = member.header + _LOCAL.size + name_size + extra_size
        if magic != b"PK\x03\x04" or header[_LOCAL.size :] != member.name:
            raise UnshardError(_DAMAGED)
        # torch pads with an extra field that repeats its own length, which guards the offset.
        if name_size != len(member.name) or not self._extras_fit(at - extra_size, extra_size):
            raise UnshardError(_DAMAGED)
        if at + member.size > self._size:
            raise UnshardError(_DAMAGED)
        return Blob(self._path, self._start + at, member.size, member.crc)

    def read(self, name: str) -> bytes:
        blob = self.blob(name)
        check_size(blob.size)
        data = self._read(blob.start - self._start, blob.size)
        if blob.crc and zlib.crc32(data) != blob.crc:
            raise UnshardError(f"its {name} fails its checksum. Copy it again.")
        return data

    def _read(self, at: int, size: int) -> bytes:
        if at < 0 or at + size > self._size:
            raise UnshardError(_DAMAGED)
        if at + size <= len(self._head):
            return self._head[at : at + size]
        if (offset := at - (self._size - len(self._tail))) >= 0:
            return self._tail[offset : offset + size]
        return read_at(self._fd, self._start + at, size)

    def _extras_fit(self, at: int, size: int) -> bool:
        extras, done = self._read(at, size), 0
        while done + 4 <= size:
            done += 4 + int.from_bytes(extras[done + 2 : done + 4], "little")
        return done == size and (size > 0 or at % 64 == 0 or self._read(at, 2) != b"FB")

    def _directory(self) -> dict[bytes, _Member]:
        end = self._size - _END.size
        magic, count, size, at = _END.unpack(self._read(end, _END.size))
        if magic != b"PK\x05\x06":
            raise UnshardError("the file is truncated. Copy it again, or use another save.")
        magic, wide = _LOCATOR.unpack(self._read(end - _LOCATOR.size, _LOCATOR.size))
        if magic == b"PK\x06\x07":
            magic, count, size, at = _END64.unpack(self._read(wide, _END64.size))
            if magic != b"PK\x06\x06":
                raise UnshardError(_DAMAGED)
        if count > MOST_ITEMS or size > MOST_DIRECTORY_BYTES:
            raise UnshardError(
                f"its zip directory claims {count:,} members in {size:,} bytes; the limits are "
                f"{MOST_ITEMS:,} and {MOST_DIRECTORY_BYTES:,}. If it is damaged, copy it again."
            )
        data, at, members = self._read(at, size), 0, {}
        for _ in range(count):
            magic, method, crc, packed, size, n, extra, note, header = _CENTRAL.unpack_from(
                data, at
            )
            at += _CENTRAL.size + n
            name = data[at - n : at]
            if _WIDE in (size, packed, header):
                size, packed, header = _widened((size, packed, header), data[at : at + extra])
            at += extra + note
            short = name.partition(b"/")[2]
            if magic != b"PK\x01\x02" or short in members or (method == 0 and packed != size):
                raise UnshardError(_DAMAGED)
            members[short] = _Member(name, header, size, crc, method != 0)
        return members


def _widened(numbers: tuple[int, ...], extras: bytes) -> list[int]:
    """Past 4 GiB, the numbers that do not fit move to a zip64 extra field."""
    at = 0
    while (field := struct.unpack_from("<HH", extras, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_WIDE)}Q", extras, at + 4))
    return [next(wide) if number == _WIDE else number for number in numbers]


def _not_zip(head: bytes) -> str:
    if not head:
        return "the file is empty: the save did not finish. Use another save."
    if head[:1] == b"\x80" and b"\x8a\x0a" in head[:13]:
        return "it is in torch's format from before 1.6. Load it and `torch.save` it again."
    return "this is not what `torch.save` writes, or it is damaged. Copy it again."
