"""Ways to damage a checkpoint's files, and to write files that torch would not."""

import io
import pickle
import pickletools
import struct
import zipfile
from itertools import pairwise

_INTEGERS = 0, 1, 2, 3, 7, 255, 4097, 1 << 16, 1 << 31, 1 << 47, 1 << 70, -1
_VALUES = [
    pickletools.optimize(pickle.dumps(value, 2))[2:-1]
    for value in (*_INTEGERS, None, True, 0.5, float("nan"), "", "x", (), (1,), [], [[]], {})
]
_PUSHES = ("BININT", "LONG1", "NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT", "EMPTY_", "GLOBAL")
_PUSHES += ("BINUNICODE", "SHORT_BINUNICODE", "BINGET", "LONG_BINGET")
_RESULTS = "TUPLE", "REDUCE", "BUILD", "SETITEM", "APPEND", "BINPERSID"


def members(archive):
    """What a `torch.save` archive holds, without its top folder's name."""
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def zipped(held, compression=zipfile.ZIP_STORED):
    """An archive with true checksums, so that damage inside it reaches what lies behind them."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as file:
        for name, data in held.items():
            file.writestr(f"archive/{name}", data)
    return buffer.getvalue()


def edit_pickle(path, edit):
    """Applies `edit` to the bytes of a bare pickle, or of an archive's."""
    data = path.read_bytes()
    if data.startswith(b"PK"):
        held = members(data)
        path.write_bytes(zipped(held | {"data.pkl": edit(held["data.pkl"])}))
    else:
        path.write_bytes(edit(data))


def text(value):
    """The opcode that pushes a string."""
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def with_another_value(data, random):
    """A pickle that still parses, in which one value is of another size or type."""
    codes = [(code.name, at) for code, _, at in pickletools.genops(data)]
    spans = [(name, at, end) for (name, at), (_, end) in pairwise(codes)]
    name, at, end = random.choice([s for s in spans if s[0].startswith(_PUSHES + _RESULTS)])
    if name.startswith(_RESULTS):
        return data[:end] + pickle.POP + random.choice(_VALUES) + data[end:]
    alike = [data[start:stop] for other, start, stop in spans if other == name]
    return data[:at] + random.choice(random.choice((alike, _VALUES))) + data[end:]
