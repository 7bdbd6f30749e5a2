"""Write the bytes of `torch.save` and of torch's checkpoint metadata, without torch."""

import pickle
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Shape, row_major

_LOCAL = struct.Struct("<4sHH6xIIIHH")
_CENTRAL = struct.Struct("<4sHHH6xIIIH12xI")
_DESCRIPTOR = struct.Struct("<4sIII")
_END = struct.Struct("<4s4xHHII2x")
_ZIP_VERSION, _ALIGNMENT, _HAS_DESCRIPTOR = 20, 64, 0x08
_CRC_IN_DESCRIPTOR, _CRC_IN_CENTRAL = 4, 16
_STORAGE = b"archive/data/0"


@dataclass(frozen=True, slots=True)
class Name:
    """A class, function or constant that the loader imports."""

    module: str
    name: str


@dataclass(frozen=True, slots=True)
class Call:
    """The result of a call that the loader makes."""

    function: Name
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Instance:
    """An object that the loader creates and then gives its `state`."""

    kind: Name
    state: Any


@dataclass(frozen=True, slots=True)
class Pairs:
    """A dict whose items are made as they are written."""

    items: Iterable[tuple[Any, Any]]


@dataclass(frozen=True, slots=True)
class _Storage:
    persistent_id: tuple[Any, ...]


def dumps(value: Any) -> bytes:
    """Pickle a value that may name classes which are not installed, as `pickle.dumps` cannot."""
    out, memo = bytearray(pickle.PROTO + b"\x02"), dict[str | Name, int]()

    def put(value: Any, then: bytes = b"") -> None:
        match value:
            case str() | Name() if value in memo:
                out.extend(pickle.LONG_BINGET + struct.pack("<I", memo[value]))
            case str() | Name():
                out.extend(_spelled(value) + pickle.LONG_BINPUT + struct.pack("<I", len(memo)))
                memo[value] = len(memo)
            case int() if type(value) is int and 0 <= value < 1 << 31:
                out.extend(pickle.BININT + struct.pack("<i", value))
            case tuple():
                put_all(b"", value, pickle.TUPLE)
            case list():
                put_all(pickle.EMPTY_LIST, value, pickle.APPENDS)
            case dict():
                put(Pairs(value.items()))
            case Pairs(items):
                put_all(pickle.EMPTY_DICT, chain.from_iterable(items), pickle.SETITEMS)
            case Call(function, args):
                put(function)
                put(args, pickle.REDUCE)
            case Instance(kind, state):
                put(kind, pickle.EMPTY_TUPLE + pickle.NEWOBJ)
                put(state, pickle.BUILD)
            case _Storage(persistent_id):
                put(persistent_id, pickle.BINPERSID)
            case _:
                out.extend(pickle.dumps(value, 2)[2:-1])
        out.extend(then)

    def put_all(first: bytes, items: Iterable[Any], last: bytes) -> None:
        out.extend(first + pickle.MARK)
        for item in items:
            put(item)
        out.extend(last)

    put(value, pickle.STOP)
    return bytes(out)


def _spelled(value: str | Name) -> bytes:
    """Return the opcode that pushes a string or a name for the first time."""
    if isinstance(value, Name):
        return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def replace_texts(pickled: bytes, pattern: bytes, change: Callable[[str], str]) -> bytes:
    """Return what `dumps` wrote, with each string that matches `pattern` changed.

    This is much quicker than pickling again, and safe because the pickle holds no offsets.
    """
    found = re.compile(re.escape(pickle.BINUNICODE) + b"....(" + pattern + b")", re.DOTALL)
    return found.sub(lambda match: _spelled(change(match[1].decode())), pickled)


def saved(value: Any) -> bytes:
    """Return what `torch.save` writes for an object that holds no tensor."""
    head, directory = _archive(pickle.dumps(value, 2), None)
    return head + directory


def around_tensor(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """Return what `torch.save` writes before a row-major tensor's bytes, and after them.

    The second part still lacks the CRC of those bytes, which `with_crc` fills in.
    """
    size, hooks = prod(shape) * dtype.size, Call(Name("collections", "OrderedDict"))
    if dtype.storage:
        kind, count, version, typed = Name("torch", dtype.storage), prod(shape), 2, []
    else:
        kind, count, version = Name("torch.storage", "UntypedStorage"), size, 3
        typed = [Name("torch", dtype.name)]
    storage = _Storage(("storage", kind, "0", "cpu", count))
    args = (storage, 0, shape, row_major(shape), False, hooks, *typed)
    return _archive(dumps(Call(Name("torch._utils", f"_rebuild_tensor_v{version}"), args)), size)


def with_crc(after: bytes, crc: int) -> bytes:
    """Put a tensor's CRC into the bytes that follow it: its descriptor and its directory entry."""
    filled = bytearray(after)
    last_entry = len(after) - _END.size - len(_STORAGE) - _CENTRAL.size
    for offset in (_CRC_IN_DESCRIPTOR, last_entry + _CRC_IN_CENTRAL):
        struct.pack_into("<I", filled, offset, crc)
    return bytes(filled)


def _archive(pickled: bytes, storage_size: int | None) -> tuple[bytes, bytes]:
    """Return a zip file in two parts, between which the storage's bytes go.

    As in torch's own files, the storage's CRC is in a data descriptor behind its bytes. So a file
    can be written from start to end, which an upload needs.
    """
    head, entries = bytearray(), []

    def begin(name: bytes, flags: int, crc: int, size: int) -> None:
        padding = -(len(head) + _LOCAL.size + len(name) + 4) % _ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        facts = _ZIP_VERSION, flags, crc, size, size, len(name)
        entries.append(_CENTRAL.pack(b"PK\1\2", _ZIP_VERSION, *facts, len(head)) + name)
        head.extend(_LOCAL.pack(b"PK\3\4", *facts, len(extra)) + name + extra)

    for name, data in {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}.items():
        begin(f"archive/{name}".encode(), 0, zlib.crc32(data), len(data))
        head.extend(data)
    descriptor = b""
    if storage_size is not None:
        begin(_STORAGE, _HAS_DESCRIPTOR, 0, storage_size)
        descriptor = _DESCRIPTOR.pack(b"PK\7\10", 0, storage_size, storage_size)
    directory, count = b"".join(entries), len(entries)
    start = len(head) + (storage_size or 0) + len(descriptor)
    end = _END.pack(b"PK\5\6", count, count, len(directory), start)
    return bytes(head), descriptor + directory + end
