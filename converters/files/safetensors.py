"""Read and write safetensors headers. The library can neither give nor fill byte ranges."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files.torch_file import sizes, well_formed
from unshard.converters.findings import about
from unshard.converters.gc_pause import gc_paused
from unshard.converters.storage.inputs import opened, parse_json, read_at
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import Handle
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Blob, LazyTensor, Shape

MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
_OFFSETS = "DCP_SHARDING_INFO"


class SavedPiece(NamedTuple):
    """One rank's piece of the tensor `name`, and the piece's corner in the whole tensor."""

    name: str
    corner: Shape
    tensor: LazyTensor


def read_header(path: StoragePath) -> dict[str, LazyTensor]:
    """Return the tensors of a safetensors file, without reading their data."""
    return _read(path, 0)[0]


def read_metadata(path: StoragePath) -> Any:
    """Return the `__metadata__` of a safetensors file, or `None`."""
    with opened(path) as (fd, _):
        return _header(fd, 0)[0].get("__metadata__")


def read_pieces(path: StoragePath, start: int = 0) -> list[SavedPiece]:
    """Return the pieces that PyTorch saved as safetensors, from byte `start` to the file's end."""
    tensors, metadata = _read(path, start)
    if not tensors:
        return []
    with about(path), well_formed(_OFFSETS):
        if _OFFSETS not in (metadata or {}):
            raise UnshardError(
                f"it has no {_OFFSETS}, so nothing says where its pieces belong. Use the files as "
                "the trainer wrote them."
            )
        places, pieces = parse_json(metadata[_OFFSETS]), []
        for name, tensor in tensors.items():
            corner = sizes(places[name]["saved_offsets"])
            if len(corner) != len(tensor.shape):
                raise ValueError
            pieces.append(SavedPiece(name, corner, tensor))
        return pieces


def _header(fd: Handle, start: int) -> tuple[dict[str, Any], int]:
    """Return the parsed header at byte `start`, and the byte at which the data begin."""
    length = int.from_bytes(read_at(fd, start, 8), "little")
    if length > MOST_HEADER_BYTES:
        raise UnshardError("this is not a safetensors file, or it is damaged. Copy it again.")
    return parse_json(read_at(fd, start + 8, length)), start + 8 + length


@gc_paused()
def _read(path: StoragePath, start: int) -> tuple[dict[str, LazyTensor], Any]:
    """Return the tensors and the metadata, once the tensors are shown to fill the file exactly."""
    with opened(path) as (fd, size):
        header, data = _header(fd, start)
        metadata = header.pop("__metadata__", None)
        tensors, end, file = {}, 0, str(path)
        with well_formed("header"):
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                if entry["dtype"] not in _BY_CODE:
                    raise UnshardError(f"{name} is {entry['dtype']}, a quantised or unknown dtype.")
                dtype, shape = _BY_CODE[entry["dtype"]], sizes(entry["shape"])
                nbytes = prod(shape) * dtype.size
                tensors[name] = LazyTensor.view(Blob(file, data + end, nbytes), shape, dtype)
                if entry["data_offsets"] != [end, end + nbytes]:
                    raise ValueError
                end += nbytes
        if data + end != size:
            fault = "truncated" if size < data + end else "longer than its header says"
            raise UnshardError(f"the file is {fault}. Copy it again.")
        return tensors, metadata


def make_header(
    tensors: Sequence[tuple[str, DType, Shape]], metadata: dict[str, str] | None = None
) -> bytes:
    """Return the bytes that come before the data of these tensors, which follow in this order."""
    header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + prod(shape) * dtype.size
        header[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text
