"""Writing `torch_dist`. torch pickles the metadata and the chunks, so its loader knows them."""

import io
import os
import pickle
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import filesystem, metadata

from unshard.converters.files.reader import Reader
from unshard.converters.files.workers import Meter, Progress, run_queues, worker_count
from unshard.converters.naming.dist_keys import Entry, extra_state_keys
from unshard.converters.tensors.lazy import LazyTensor, Shape, blocks
from unshard.converters.writers.executor import created, write_at, writing

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CHUNK = 16 << 20
_FILE = 1 << 30


class _Chunk(NamedTuple):
    key: str
    corner: Shape
    shape: Shape
    values: LazyTensor


def write_torch_dist(
    folder: Path,
    entries: Mapping[str, Entry],
    args: Mapping[str, Any] | None,
    *,
    workers: int | None,
    fsync: bool,
    progress: Progress | None,
) -> None:
    """All but `metadata.json`, which marks the checkpoint as whole. Trainers want `args`."""
    common = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0} if args else {}
    chunks = {key: list(_chunks(key, entry)) for key, entry in entries.items()}
    files: list[list[_Chunk]] = [[]]
    size = total = 0
    for chunk in (chunk for found in chunks.values() for chunk in found):
        if size >= _FILE:
            files.append([])
            size = 0
        files[-1].append(chunk)
        size, total = size + chunk.values.nbytes, total + chunk.values.nbytes
    meter, places = Meter(total, progress), []

    def write(reader: Reader, task: tuple[str, list[_Chunk]]) -> None:
        name, own = task
        with created(folder / name, fsync) as fd, writing(folder / name):
            for chunk in own:
                data = torch.from_numpy(reader.read(chunk.values).reshape(-1).view(np.uint8))
                tensor = data.view(getattr(torch, chunk.values.dtype.name)).view(chunk.shape)
                index = metadata.MetadataIndex(chunk.key, chunk.corner)
                places.append((index, _append(fd, name, _saved(tensor))))
                meter.add(chunk.values.nbytes)

    tasks = ((f"__{number}_0.distcp", own) for number, own in enumerate(files))
    run_queues([tasks], write, min(worker_count(workers), 4))
    described: dict[str, Any] = {
        key: _described(entries[key], found) for key, found in chunks.items()
    }
    # From megatron-core 0.19 the common state is an entry, and before that a file.
    objects = dict.fromkeys(extra_state_keys(entries), _saved([None]))
    objects["common_state/shard_0_1"] = _saved([common])
    name = f"__{len(files)}_0.distcp"
    with created(folder / name, fsync) as fd, writing(folder / name):
        for key, data in objects.items():
            described[key] = metadata.BytesStorageMetadata()
            places.append((metadata.MetadataIndex(key), _append(fd, name, data)))
    places.sort(key=lambda place: (place[1].relative_path, place[1].offset))
    index = metadata.Metadata(described, storage_data=dict(places))
    for name, data in (
        ("common.pt", _saved(common)),
        (".metadata", memoryview(pickle.dumps(index, 4))),
    ):
        with created(folder / name, fsync) as fd, writing(folder / name):
            write_at(fd, data, 0)


def _chunks(key: str, entry: Entry) -> Iterator[_Chunk]:
    for index, tensor in entry.parts.items():
        for box in blocks(tensor.shape, _CHUNK // tensor.dtype.size):
            corner, part = (*index, *(side.start for side in box)), tensor.crop(box)
            yield _Chunk(key, corner, (1,) * len(index) + part.shape, part)


def _described(entry: Entry, chunks: list[_Chunk]) -> metadata.TensorStorageMetadata:
    return metadata.TensorStorageMetadata(
        properties=metadata.TensorProperties(dtype=getattr(torch, entry.first.dtype.name)),
        size=torch.Size(entry.leading + entry.first.shape),
        chunks=[
            metadata.ChunkStorageMetadata(torch.Size(c.corner), torch.Size(c.shape)) for c in chunks
        ],
    )


def _saved(value: object) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def _append(fd: int, name: str, data: memoryview) -> Any:
    start = os.lseek(fd, 0, os.SEEK_END)
    write_at(fd, data, start)
    return filesystem._StorageInfo(name, start, len(data))
