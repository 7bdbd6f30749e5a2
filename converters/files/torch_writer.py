"""Write the bytes of `torch.save` and of torch's checkpoint metadata, without torch."""

import pickle
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
_PROTOCOL = pickle.PROTO + b"\x02"


@dataclass(frozen=True, slots=True)
class Name:
    """A class, function or constant that the loader imports."""

    module: str
    name: str


@dataclass(frozen=True, slots=True)
class Call:
    """The result of a call that the loader makes."""

    function: "Name | Opcodes"
    args: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True)
class Instance:
    """An object that the loader creates and then gives its `state`."""

    kind: "Name | Opcodes"
    state: Any


@dataclass(frozen=True, slots=True)
class _Storage:
    persistent_id: tuple[Any, ...]


class Opcodes(bytes):
    """A value that is pickled already."""


SLOT = Opcodes(b"\0(a slot in a template)\0")


def dumps(value: Any) -> bytes:
    """Return a whole pickle. Unlike `pickle.dumps`, this can name what it cannot import."""
    return _PROTOCOL + encoded(value) + pickle.STOP


def encoded(value: Any) -> bytes:
    """Return the pickle opcodes that put one value on the loader's stack."""
    match value:
        case str():
            text = value.encode()
            return pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
        case Opcodes():
            return value
        case int() if type(value) is int and 0 <= value < 1 << 31:
            return pickle.BININT + value.to_bytes(4, "little")
        case tuple():
            return b"".join([pickle.MARK, *map(encoded, value), pickle.TUPLE])
        case list():
            return encoded_list(map(encoded, value))
        case dict():
            return encoded_dict(encoded(key) + encoded(item) for key, item in value.items())
        case Name(module, name):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case Call(function, args):
            return encoded(function) + encoded(args) + pickle.REDUCE
        case Instance(kind, state):
            new = encoded(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            return new + encoded(state) + pickle.BUILD
        case _Storage(persistent_id):
            return encoded(persistent_id) + pickle.BINPERSID
    return pickle.dumps(value, 2)[2:-1]


def encoded_list(items: Iterable[bytes]) -> bytes:
    """Return the opcodes of a list, given those of each item."""
    return b"".join([pickle.EMPTY_LIST, pickle.MARK, *items, pickle.APPENDS])


def encoded_dict(items: Iterable[bytes]) -> bytes:
    """Return the opcodes of a dict, given those of each key followed by its value."""
    return b"".join([pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS])


def template(value: Any) -> bytes:
    """Return a value's opcodes as a format for `%`, which takes the opcodes of each `SLOT`."""
    return encoded(value).replace(b"%", b"%%").replace(SLOT, b"%b")


class Memo:
    """The names and strings that a large pickle spells once, at its start, and then refers to."""

    def __init__(self) -> None:
        self._references: dict[str | Name, Opcodes] = {}
        self._definitions: list[bytes] = []

    def __call__(self, value: str | Name) -> Opcodes:
        """Return the opcodes that refer to a value."""
        if value not in self._references:
            number = len(self._references).to_bytes(4, "little")
            self._definitions.append(encoded(value) + pickle.LONG_BINPUT + number + pickle.POP)
            self._references[value] = Opcodes(pickle.LONG_BINGET + number)
        return self._references[value]

    def dumps(self, opcodes: bytes) -> bytes:
        """Return the whole pickle of a value whose opcodes refer to this memo."""
        return b"".join([_PROTOCOL, *self._definitions, opcodes, pickle.STOP])


def replace_texts(pickled: bytes, pattern: bytes, change: Callable[[str], str]) -> bytes:
    """Return what `dumps` wrote, with each string that matches `pattern` changed.

    This is much quicker than pickling again, and safe because the pickle holds no offsets.
    """
    found = re.compile(re.escape(pickle.BINUNICODE) + b"....(" + pattern + b")", re.DOTALL)
    return found.sub(lambda match: encoded(change(match[1].decode())), pickled)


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
