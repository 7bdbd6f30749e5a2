"""Lay out the files of a `torch_dist` checkpoint, for the file executor to fill."""

import threading
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from unshard.arch.megatron.modules import GROUPED_EXPERTS
from unshard.converters.files.torch_writer import (
    SLOT,
    Call,
    Instance,
    Memo,
    Name,
    around_tensor,
    encoded,
    encoded_dict,
    encoded_list,
    replace_texts,
    saved,
    template,
    with_crc,
)
from unshard.converters.gather.dist_keys import Entry, extra_state_keys
from unshard.converters.gc_pause import gc_paused
from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DTYPES, DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape, blocks, slices, zeros
from unshard.converters.writers.output_files import Named, OutputFile, Write

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CHUNK = 16 << 20  # A rank that loads reads the whole of each chunk that it needs a part of.
_EXPERT_CHUNK = 64 << 20  # An expert's matrix nearly always goes to one rank, whole.
_FILE = 512 << 20
_DCP = "torch.distributed.checkpoint"
_BYTE = DTYPES["uint8"]


@dataclass(slots=True)
class _Chunk:
    """The progress of one chunk's values, and of the bytes after them that will hold their CRC."""

    start: int
    end: int
    after: bytes
    missing: int
    """How many bytes, of the values and of `after`, have yet to come."""
    crc: int = 0


@dataclass(frozen=True)
class _File(OutputFile):
    """A file that holds the bytes `start`, and then chunks."""

    start: bytes = b""
    chunks: Sequence[_Chunk] = ()
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def header(self) -> bytes:
        return self.start

    def put(self, write: Write, block: bytes | memoryview, start: int) -> None:
        """Write a block, but hold a chunk's last bytes back until its CRC is known.

        Threads bring a chunk's blocks in any order. A CRC is linear, so each block adds its own,
        shifted by the number of bytes that follow it in the chunk.
        """
        index = bisect_right(self.chunks, start, key=attrgetter("start")) - 1
        if index < 0 or start >= self.chunks[index].end + len(self.chunks[index].after):
            write(block, start)
            return
        chunk, share = self.chunks[index], 0
        if start < chunk.end:
            share = crc32_combine(crc32(block), 0, chunk.end - start - len(block))
            write(block, start)
        with self._lock:
            chunk.crc ^= share
            chunk.missing -= len(block)
            is_last = chunk.missing == 0 and len(block) > 0
        if is_last:
            write(with_crc(chunk.after, chunk.crc), chunk.end)


@dataclass(frozen=True, eq=False)
class _Literal(Computed):
    """Fixed bytes, as a tensor."""

    data: bytes

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        return np.frombuffer(self.data, np.uint8)[slices(box)]


class _Place(NamedTuple):
    """Where a chunk of a tensor, or a pickled object, is stored. An object has no corner."""

    key: str
    corner: Shape | None
    shape: Shape
    file: str
    start: int
    size: int


@gc_paused()
def torch_dist_files(
    entries: Mapping[str, Entry], args: Mapping[str, Any] | None, inside: str, at_top: bool
) -> list[OutputFile]:
    """Lay out every file of a checkpoint but `metadata.json`, which marks it as whole.

    Args:
        entries: The tensors, by their keys in the checkpoint.
        args: The arguments that Megatron-LM and Bridge look for, if they are to be recorded.
        inside: The subfolder for the files, with its slash, or an empty string.
        at_top: Whether to describe the checkpoint in the top folder too, pointing into `inside`.
    """
    files: list[tuple[list[Named], list[_Chunk]]] = []
    places, at = [], _FILE
    for key, corner, shape, values in _chunks(entries):
        if at >= _FILE:
            files.append(([], []))
            at = 0
        tensors, chunks = files[-1]
        before, after, after_bytes = _framing(values.dtype, shape)
        start, rest = at + before.nbytes, values.nbytes + after.nbytes
        tensors += (key, before), (key, values), (key, after)
        chunks.append(_Chunk(start, start + values.nbytes, after_bytes, rest))
        places.append(_Place(key, corner, shape, _file_name(len(files) - 1), at, start + rest - at))
        at = start + rest

    # From megatron-core 0.19 the common state is an entry, and before that a file.
    common = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0} if args else {}
    objects = dict.fromkeys(extra_state_keys(entries), saved([None]))
    objects["common_state/shard_0_1"] = saved([common])
    last, at = _file_name(len(files)), 0
    for key, data in objects.items():
        places.append(_Place(key, None, (), last, at, len(data)))
        at += len(data)
    metadata = _metadata(entries, places)
    small = {
        inside + last: b"".join(objects.values()),
        inside + "common.pt": saved(common),
        inside + ".metadata": metadata,
    }
    if at_top:
        small["common.pt"] = saved(common)
        small[".metadata"] = replace_texts(metadata, rb"__\d+_0\.distcp", lambda n: inside + n)
    return [
        *(
            _File(inside + _file_name(number), tensors, chunks=chunks)
            for number, (tensors, chunks) in enumerate(files)
        ),
        *(_File(name, [], data) for name, data in small.items()),
    ]


@cache
def _file_name(number: int) -> str:
    return f"__{number}_0.distcp"


def _chunks(entries: Mapping[str, Entry]) -> Iterator[tuple[str, Shape, Shape, LazyTensor]]:
    """Cut the entries into chunks, and yield each one's key, corner, shape and values."""
    for key, entry in entries.items():
        most = _EXPERT_CHUNK if GROUPED_EXPERTS.fullmatch(key) else _CHUNK
        boxes = list(blocks(entry.first.shape, most // entry.first.dtype.size))
        starts = [tuple(side.start for side in box) for box in boxes]
        for index, tensor in entry.parts.items():
            for box, start in zip(boxes, starts):
                corner, part = index + start, tensor.crop(box) if len(boxes) > 1 else tensor
                yield key, corner, (1,) * len(index) + part.shape, part


@cache
def _framing(dtype: DType, shape: Shape) -> tuple[LazyTensor, LazyTensor, bytes]:
    """Return the zip framing before and after a chunk as tensors, and the latter as bytes too."""
    before, after = around_tensor(dtype, shape)
    return _as_tensor(before), _as_tensor(after), after


def _as_tensor(data: bytes) -> LazyTensor:
    return _Literal("zip", zeros((len(data),), _BYTE), data).tensor(_BYTE)


def _metadata(entries: Mapping[str, Entry], places: Sequence[_Place]) -> bytes:
    """Return `.metadata`. It has a record for every chunk, so those are made from templates."""
    memo = Memo()

    def record(kind: str, module: str = "metadata", **fields: Any) -> Instance:
        state = {memo(name): value for name, value in fields.items()}
        return Instance(memo(Name(f"{_DCP}.{module}", kind)), state)

    @cache
    def size(shape: Shape | None) -> bytes:
        return encoded(shape if shape is None else Call(memo(Name("torch", "Size")), (shape,)))

    chunk = template(record("ChunkStorageMetadata", offsets=SLOT, sizes=SLOT))
    tensor = template(record("TensorStorageMetadata", properties=SLOT, size=SLOT, chunks=SLOT))
    an_object = encoded(record("BytesStorageMetadata"))
    location = template(record("MetadataIndex", fqn=SLOT, index=None, offset=SLOT))
    location += template(
        record("_StorageInfo", "filesystem", relative_path=SLOT, offset=SLOT, length=SLOT)
    )
    described: list[bytes] = []
    located: list[bytes] = []
    for key, group in groupby(places, lambda place: place.key):
        own, entry = list(group), entries.get(key)
        name = memo(key) if entry else encoded(key)
        if entry:
            chunks = encoded_list(chunk % (size(p.corner), size(p.shape)) for p in own)
            whole = size(entry.leading + entry.first.shape)
            described.append(name + tensor % (_properties(entry.first.dtype), whole, chunks))
        else:
            described.append(name + an_object)
        located += (
            location % (name, size(p.corner), memo(p.file), encoded(p.start), encoded(p.size))
            for p in own
        )
    metadata = template(record("Metadata", state_dict_metadata=SLOT, storage_data=SLOT))
    return memo.dumps(metadata % (encoded_dict(described), encoded_dict(located)))


@cache
def _properties(dtype: DType) -> bytes:
    """Return the opcodes of torch's `TensorProperties` for a plain tensor of this dtype."""
    state = (
        Name("torch", dtype.name),
        Call(Name("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,
        Call(Name(f"{_DCP}.metadata", "_MEM_FORMAT_ENCODING"), (0,)),
        False,
    )
    return encoded(Instance(Name(f"{_DCP}.metadata", "TensorProperties"), state))
