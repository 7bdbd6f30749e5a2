"""The files of a `torch_dist` checkpoint, as shards that the file executor fills."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from unshard.converters.files.torch_writer import (
    Call,
    Instance,
    Name,
    Pairs,
    around_tensor,
    dumps,
    saved,
)
from unshard.converters.gather.dist_keys import Entry, extra_state_keys
from unshard.converters.gc_pause import gc_paused
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, blocks, slices, zeros
from unshard.converters.writers.output_files import Named, OutputFile

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CHUNK = 16 << 20  # A rank that loads reads the whole of each chunk that it needs a part of.
_FILE = 512 << 20
_DCP = "torch.distributed.checkpoint"
_BYTE = DTYPES["uint8"]


@dataclass(frozen=True)
class _File(OutputFile):
    """The bytes `start`, and then those of the tensors."""

    start: bytes = b""

    @cached_property
    def header(self) -> bytes:
        return self.start


@dataclass(frozen=True, eq=False)
class _Literal(Computed):
    data: bytes

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        return np.frombuffer(self.data, np.uint8)[slices(box)]


class _Place(NamedTuple):
    """Where a chunk is stored, or an object, which has no corner."""

    key: str
    corner: Shape | None
    shape: Shape
    file: str
    start: int
    size: int


@gc_paused()
def torch_dist_files(
    entries: Mapping[str, Entry], args: Mapping[str, Any] | None, inside: str
) -> list[OutputFile]:
    """All but `metadata.json`, which marks the checkpoint as whole. Trainers want `args`."""
    files: list[list[Named]] = [[]]
    places, at = [], 0
    for key, corner, shape, values in _chunks(entries):
        if at >= _FILE:
            files.append([])
            at = 0
        before, after = _framing(values.dtype, shape)
        size = before.nbytes + values.nbytes + after.nbytes
        places.append(_Place(key, corner, shape, _file_name(len(files) - 1), at, size))
        files[-1] += (key, before), (key, values), (key, after)
        at += size

    # From megatron-core 0.19 the common state is an entry, and before that a file.
    common = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0} if args else {}
    objects = dict.fromkeys(extra_state_keys(entries), saved([None]))
    objects["common_state/shard_0_1"] = saved([common])
    last, at = _file_name(len(files)), 0
    for key, data in objects.items():
        places.append(_Place(key, None, (), last, at, len(data)))
        at += len(data)
    return [
        *(_File(inside + _file_name(number), parts) for number, parts in enumerate(files)),
        _File(inside + last, [], b"".join(objects.values())),
        _File(inside + "common.pt", [], saved(common)),
        _File(inside + ".metadata", [], _metadata(entries, places)),
    ]


@cache
def _file_name(number: int) -> str:
    return f"__{number}_0.distcp"


def _chunks(entries: Mapping[str, Entry]) -> Iterator[tuple[str, Shape, Shape, LazyTensor]]:
    for key, entry in entries.items():
        for index, tensor in entry.parts.items():
            for box in blocks(tensor.shape, _CHUNK // tensor.dtype.size):
                corner, part = (*index, *(side.start for side in box)), tensor.crop(box)
                yield key, corner, (1,) * len(index) + part.shape, part


@cache
def _framing(dtype: DType, shape: Shape) -> list[LazyTensor]:
    """Each chunk is a `torch.save` archive of its own."""
    parts = around_tensor(dtype, shape)
    return [_Literal("zip", zeros((len(data),), _BYTE), data).tensor(_BYTE) for data in parts]


def _metadata(entries: Mapping[str, Entry], places: Sequence[_Place]) -> bytes:
    by_key: dict[str, list[_Place]] = {}
    for place in places:
        by_key.setdefault(place.key, []).append(place)
    described = (
        (key, _tensor(entries[key], own) if key in entries else _record("BytesStorageMetadata"))
        for key, own in by_key.items()
    )
    stored = Pairs(map(_located, places))
    return dumps(_record("Metadata", state_dict_metadata=Pairs(described), storage_data=stored))


def _tensor(entry: Entry, places: Sequence[_Place]) -> Instance:
    properties = (
        Name("torch", entry.first.dtype.name),
        Call(Name("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,
        Call(Name(f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"), (0,)),
        False,
    )
    return _record(
        "TensorStorageMetadata",
        properties=Instance(Name(f"{_DCP}.metadata", "TensorProperties"), properties),
        size=_size(entry.leading + entry.first.shape),
        chunks=[
            _record("ChunkStorageMetadata", offsets=_size(place.corner), sizes=_size(place.shape))
            for place in places
        ],
    )


def _located(place: _Place) -> tuple[Instance, Instance]:
    where = {"relative_path": place.file, "offset": place.start, "length": place.size}
    return (
        _record("MetadataIndex", fqn=place.key, index=None, offset=_size(place.corner)),
        Instance(Name(f"{_DCP}.filesystem", "_StorageInfo"), where),
    )


def _record(kind: str, **fields: Any) -> Instance:
    return Instance(Name(f"{_DCP}.metadata", kind), fields)


def _size(shape: Shape | None) -> Call | None:
    return None if shape is None else Call(Name("torch", "Size"), (shape,))
