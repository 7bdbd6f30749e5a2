"""Read the `.metadata` pickle of PyTorch's distributed checkpoint.

The pickle has three records for each chunk, and most chunks are the optimizer's. Templates reduce
each record to a few bytes, and equal boxes and corners share one object.
"""

import pickle
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files import pickles
from unshard.converters.files.fast import pickle_templates
from unshard.converters.files.fast.pickle_templates import Match, Read, Repeat, Template, filled
from unshard.converters.files.pickles import Data, Memo, Record
from unshard.converters.files.torch_file import sizes, well_formed
from unshard.converters.gc_pause import gc_paused
from unshard.converters.storage.inputs import opened, read_at
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Shape

MOST_CHUNKS = 20_000_000
MOST_METADATA_BYTES = 2048 << 20
_BLOCK = 32 << 20
_PLANS = pickle.SHORT_BINUNICODE + b"\x0fall_local_plans"


class Place(NamedTuple):
    """Where a chunk lies in its tensor."""

    corner: Shape
    shape: Shape


@dataclass(slots=True)
class Contents:
    """The chunks in one file, as parallel lists."""

    keys: list[str] = field(default_factory=list)
    corners: list[Shape] = field(default_factory=list)
    starts: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("Q"))


@dataclass
class Metadata:
    """What one `.metadata` file says."""

    entries: dict[Any, Any] = field(default_factory=dict)
    """torch's record for each key. `place_of` reads the record's chunks."""
    files: dict[str, Contents] = field(default_factory=lambda: defaultdict(Contents))
    planner: Any = None
    """For each key, the keys of the nested dicts that torch joined to make it."""

    def add(self, key: object, corner: Shape, name: object, start: int, size: int) -> None:
        """Record that the file `name` holds the chunk of `key` at `corner`."""
        if type(key) is not str or type(name) is not str or not 0 <= start | size < 1 << 48:
            raise ValueError
        file = self.files[name]
        file.keys.append(key)
        file.corners.append(corner)
        file.starts.append(start)
        file.sizes.append(size)


def place_of(chunk: Any) -> Place:
    """Return the place of a chunk, whether a template or the plain reader read it."""
    if type(chunk) is Place:
        return chunk
    return Place(sizes(chunk.fields["offsets"]), sizes(chunk.fields["sizes"]))


def read_metadata(path: StoragePath) -> Metadata:
    """Read a `.metadata` file, without the save plans that may follow its tables."""
    with gc_paused(), opened(path) as (fd, size), well_formed("checkpoint metadata"):
        pickles.check_size(size, MOST_METADATA_BYTES)
        data = bytearray()
        # Megatron may append every rank's save plan, which is as long again and of no use here.
        while len(data) < size:
            seen = len(data)
            data += read_at(fd, seen, min(_BLOCK, size - seen))
            if not seen and b"ChunkStorageMetadata" not in data:
                pickles.check_size(size)  # Only its chunks can make real metadata large.
            if (end := data.find(_PLANS, max(0, seen - len(_PLANS)))) >= 0:
                data[end:] = pickle.SETITEMS + pickle.BUILD + pickle.STOP
                with suppress(UnshardError, AttributeError, KeyError):
                    return _parsed(data)
                return _parsed(read_at(fd, 0, size))
        return _parsed(data)


def _parsed(data: Data) -> Metadata:
    metadata = Metadata()
    repeats = {
        "ChunkStorageMetadata": Repeat("BUILD", _places),
        "MetadataIndex": Repeat("BUILD", partial(_locations, metadata), 2, shares_texts=True),
    }
    fields = pickle_templates.loads(data, repeats).fields
    metadata.entries, metadata.planner = fields["state_dict_metadata"], fields.get("planner_data")
    for index, info in fields["storage_data"].items():
        metadata.add(*_location(index, info))
    return metadata


def _location(index: Record, info: Record) -> tuple[Any, Shape, Any, int, int]:
    """Return a chunk's key and corner, and its file, start and size."""
    at, where = index.fields, info.fields
    if where.get("transform_descriptors"):
        raise UnshardError("its chunks are compressed. Save it without extensions.")
    corner = () if at.get("offset") is None else sizes(at["offset"])
    start, size = sizes((where["offset"], where["length"]))
    return at["fqn"], corner, where["relative_path"], start, size


class _Decoded(dict[Any, Any]):
    """A cache from the bytes in a template's blanks to the value that they encode."""

    def __init__(self, decode: Callable[[Any], Any]) -> None:
        self._decode = decode

    def __missing__(self, blanks: Any) -> Any:
        value = self[blanks] = self._decode(blanks)
        return value


def _counts(blanks: Sequence[bytes], numbers: Sequence[int], memo: Memo) -> Shape:
    return sizes([filled(blanks[number - 1], memo) for number in numbers])


def _places(template: Template, memo: Memo) -> Read:
    """Return a reader for the `ChunkStorageMetadata` records that match this template."""
    corner, shape = place_of(template.values[0])
    places = _Decoded(lambda b: Place(_counts(b, corner, memo), _counts(b, shape, memo)))
    return lambda found: places[found.groups()]


def _locations(metadata: Metadata, template: Template, memo: Memo) -> Read:
    """Return a reader that adds each matching entry of `storage_data` to `metadata`."""
    key, corner, name, start, size = _location(*template.values)
    if type(key) is not int or type(name) is not int:
        raise ValueError
    # `itemgetter` is the quicker, but it returns a tuple only for two or more items.
    sides = (
        itemgetter(*corner) if len(corner) > 1 else lambda found: tuple(map(found.group, corner))
    )
    corners = _Decoded(lambda blanks: sizes([filled(blank, memo) for blank in blanks]))
    known = _Decoded(lambda blank: filled(blank, memo))

    def read(found: Match) -> None:
        at, length = filled(found[start], memo), known[found[size]]
        metadata.add(known[found[key]], corners[sides(found)], known[found[name]], at, length)

    return read
