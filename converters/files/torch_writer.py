"""What `torch.save` and torch's checkpoint metadata look like, written without torch."""

import pickle
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Shape, row_major

_LOCAL = struct.Struct("<4sH8xIIIHH")
_CENTRAL = struct.Struct("<4sHH8xIIIH12xI")
_END = struct.Struct("<4s4xHHII2x")
_ZIP_VERSION, _ALIGNMENT = 20, 64


@dataclass(frozen=True, slots=True)
class Name:
    """A class, function or constant that the loader imports."""

    module: str
    name: str


@dataclass(frozen=True, slots=True)
class Call:
    function: Name
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Instance:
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
    """`pickle.dumps`, which can only name what it can import."""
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
    if isinstance(value, Name):
        return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def saved(value: Any) -> bytes:
    """`torch.save` of an object that holds no tensor."""
    return b"".join(_archive(pickle.dumps(value, 2), None))


def around_tensor(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """What `torch.save` writes before a row-major tensor's bytes, and after them."""
    size, hooks = prod(shape) * dtype.size, Call(Name("collections", "OrderedDict"))
    if dtype.storage:
        kind, count, version, typed = Name("torch", dtype.storage), prod(shape), 2, []
    else:
        kind, count, version = Name("torch.storage", "UntypedStorage"), size, 3
        typed = [Name("torch", dtype.name)]
    storage = _Storage(("storage", kind, "0", "cpu", count))
    args = (storage, 0, shape, row_major(shape), False, hooks, *typed)
    return _archive(dumps(Call(Name("torch._utils", f"_rebuild_tensor_v{version}"), args)), size)


def _archive(pickled: bytes, storage_size: int | None) -> tuple[bytes, bytes]:
    """A zip file, cut where its last member's bytes go.

    That member has no checksum, as under torch's `set_crc32_options(False)`. So no header
    depends on the data, and any thread can write any part of the file.
    """
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    members = [(name, data, len(data)) for name, data in small.items()]
    if storage_size is not None:
        members.append(("data/0", b"", storage_size))
    head = directory = b""
    for short, data, size in members:
        name = f"archive/{short}".encode()
        facts = zlib.crc32(data), size, size, len(name)
        padding = -(len(head) + _LOCAL.size + len(name) + 4) % _ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        directory += _CENTRAL.pack(b"PK\1\2", _ZIP_VERSION, _ZIP_VERSION, *facts, len(head)) + name
        head += _LOCAL.pack(b"PK\3\4", _ZIP_VERSION, *facts, len(extra)) + name + extra + data
    start, count = len(head) + (storage_size or 0), len(members)
    return head, directory + _END.pack(b"PK\5\6", count, count, len(directory), start)
