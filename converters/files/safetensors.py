"""The safetensors header, both ways. The library cannot give or fill byte ranges."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.torch_file import sizes, well_formed
from unshard.converters.storage.inputs import opened, parse_json, read_at
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import Handle
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import LazyTensor, Shape

MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}


def _header(fd: Handle) -> tuple[dict[str, Any], int]:
    length = int.from_bytes(read_at(fd, 0, 8), "little")
    if length > MOST_HEADER_BYTES:
        raise UnshardError("this is not a safetensors file, or it is damaged. Copy it again.")
    return parse_json(read_at(fd, 8, length)), length


def read_metadata(path: StoragePath) -> Any:
    with opened(path) as (fd, _):
        return _header(fd)[0].get("__metadata__")


def read_header(path: StoragePath) -> dict[str, LazyTensor]:
    with opened(path) as (fd, size):
        header, length = _header(fd)
        header.pop("__metadata__", None)
        tensors, end = {}, 0
        with well_formed("header"):
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                if entry["dtype"] not in _BY_CODE:
                    raise UnshardError(f"{name} is {entry['dtype']}, a quantised or unknown dtype.")
                dtype, shape = _BY_CODE[entry["dtype"]], sizes(entry["shape"])
                tensors[name] = LazyTensor.in_file(str(path), 8 + length + end, shape, dtype.name)
                if entry["data_offsets"] != [end, end + tensors[name].nbytes]:
                    raise ValueError
                end += tensors[name].nbytes
        if 8 + length + end != size:
            fault = "truncated" if size < 8 + length + end else "longer than its header says"
            raise UnshardError(f"the file is {fault}. Copy it again.")
        return tensors


def make_header(tensors: Sequence[tuple[str, DType, Shape]]) -> bytes:
    """All that comes before the data of these tensors, which follow in order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + prod(shape) * dtype.size
        header[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text
