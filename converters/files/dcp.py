"""Read PyTorch's distributed checkpoint (DCP): a `.metadata` pickle, and files of chunks.

A chunk is one rank's box of one tensor. By default each chunk is a small `torch.save` archive;
with `SerializationFormat.SAFETENSORS`, all chunks of a file are one safetensors block. With
`use_collectives=False` each rank writes a `__R.metadata` of its own, and saves its own copy of any
tensor that several ranks hold.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from heapq import nlargest
from itertools import chain, compress
from math import prod
from operator import add
from typing import Any, NamedTuple

import numpy as np

from unshard.arch import UnshardError
from unshard.arch.errors import spans
from unshard.converters.files import dcp_metadata
from unshard.converters.files.archive import Archive
from unshard.converters.files.dcp_metadata import Contents, Place, place_of, read_metadata
from unshard.converters.files.fast.chunk_templates import Chunk, Wanted, read_chunks
from unshard.converters.files.safetensors import read_pieces
from unshard.converters.files.torch_file import TorchFile, dtype_of, sizes, well_formed
from unshard.converters.findings import Problems, about
from unshard.converters.gc_pause import gc_paused
from unshard.converters.storage.inputs import inside, names_in, opened, read_ranges
from unshard.converters.storage.prefetch import read_ahead
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Blob, LazyTensor, Piece, Shape, row_major

log = logging.getLogger(__name__)

METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
_RANK_SHARD = re.compile(r"__(\d{1,6})_\d+\.distcp")


class ChunkCopy(NamedTuple):
    """A chunk of the tensor `key` that a second rank saved too."""

    key: str
    kept: LazyTensor
    copy: LazyTensor


def is_dcp(names: Sequence[str]) -> bool:
    """Return whether a folder with these entries is a distributed checkpoint, whole or not."""
    return any(n == METADATA or n.endswith(".distcp") or _RANK_METADATA.fullmatch(n) for n in names)


class Dcp:
    """The metadata of one distributed checkpoint, from which its tensors are located."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self._metadata_paths = _metadata_paths(folder)
        self._files: dict[str, Contents] = {}
        self._key_paths: dict[Any, Any] = {}
        self._tensors: dict[str, list[dict[str, Any]]] = defaultdict(list)
        """torch's record of each tensor: one in all, or one from each rank's metadata."""
        objects: dict[str, None] = {}
        for path, fetch in read_ahead(read_metadata, self._metadata_paths):
            metadata = fetch()
            with about(path), well_formed("checkpoint metadata"):
                if twice := metadata.files.keys() & self._files.keys():
                    raise UnshardError(
                        f"another rank's metadata lists {min(twice)} too, so one is a copy of the "
                        "other. Copy the checkpoint again."
                    )
                self._files |= metadata.files
                if type(metadata.planner) is dict:
                    self._key_paths |= metadata.planner
                for key, entry in metadata.entries.items():
                    if type(key) is not str:
                        raise ValueError
                    if entry.kind == "BytesStorageMetadata":
                        objects[key] = None
                    else:
                        self._tensors[key].append(entry.fields)
        self.object_keys = list(objects)
        """The keys of the values that were pickled whole."""
        with about(self._metadata_paths[0]), well_formed("checkpoint metadata"):
            self._check_chunk_count()
            self._paths = {name: inside(folder, name) for name in self._files}

    def _check_chunk_count(self) -> None:
        """Refuse records that share one long list of chunks, which is cheap to write but not read.

        A few missing chunks pass here, and are named later with their tensors.
        """
        declared = sum(len(entry["chunks"]) for entry in chain(*self._tensors.values()))
        stored = sum(len(file.keys) for file in self._files.values())
        if stored > dcp_metadata.MOST_CHUNKS:
            raise UnshardError(f"it lists over {dcp_metadata.MOST_CHUNKS:,} chunks, the limit.")
        if declared > 2 * stored + 10_000:
            raise UnshardError(
                f"it lists {declared:,} chunks, but places only {stored:,} in files, so it is "
                "damaged. Copy it again."
            )

    @property
    def tensor_keys(self) -> list[str]:
        return list(self._tensors)

    @property
    def shard_count(self) -> int:
        """The number of files that hold chunks."""
        return len(self._files)

    def shape_and_floating(self, key: str) -> tuple[Shape, bool]:
        """Return a tensor's shape, and whether it holds floats. A damaged record gives a scalar."""
        with suppress(UnshardError), well_formed("tensor"):
            entry = self._tensors[key][0]
            return sizes(entry["size"]), _dtype(entry).floating
        return (), False

    def largest_objects(self, keys: Iterable[str], count: int) -> list[str]:
        """Return the `count` largest of these values that were pickled whole."""
        lengths = dict.fromkeys(keys, 0)
        if len(lengths) > count:
            for file in self._files.values():
                lengths |= ((k, n) for k, n in zip(file.keys, file.sizes) if k in lengths)
        return nlargest(count, lengths, key=lengths.__getitem__)

    def path_of(self, key: str) -> list[str]:
        """Return the keys of the nested dicts that torch joined into `key`."""
        path = self._key_paths.get(key)
        if type(path) is tuple and all(type(step) in (str, int) for step in path):
            steps = [str(step) for step in path]
            if steps and ".".join(steps) == key:
                return steps
        return [key]

    def files(self) -> list[StoragePath]:
        """Return the shards and the metadata."""
        # `prune` deletes these, so it must not be enough for the metadata to name a file.
        shards = (path for path in self._paths.values() if path.suffix == ".distcp")
        return [*shards, *self._metadata_paths]

    def saved_object(self, key: str) -> Any:
        """Return a value that was pickled whole, as inert records, or `None` if there is none."""
        for name, contents in self._files.items():
            if key in contents.keys:
                path, at = self._paths[name], contents.keys.index(key)
                with opened(path) as (fd, _):
                    span = contents.starts[at], contents.sizes[at]
                    return TorchFile(Archive(partial(read_ranges, fd), str(path), *span)).root
        return None

    @gc_paused()
    def tensors(
        self, keys: Iterable[str], problems: Problems
    ) -> tuple[dict[str, LazyTensor], list[ChunkCopy]]:
        """Locate the tensors of `keys`, and any further copies of their chunks.

        No other entry's chunks are opened. Damage is added to `problems`.
        """
        tensors, metadata = {}, self._metadata_paths[0]
        for key in keys:
            with problems.collecting(f"{metadata}: {key}"), well_formed("tensor"):
                tensors[key] = self._declared(key)
        known, copies = len(problems), []
        chunks: dict[str, dict[Shape, Chunk]] = {key: {} for key in tensors}
        for key, corner, chunk in self._chunks(tensors, problems):
            if chunk.like.pieces and (kept := chunks[key].setdefault(corner, chunk)) is not chunk:
                copies.append(ChunkCopy(key, _as_tensor(kept), _as_tensor(chunk)))
        if len(problems) == known:
            for key, whole in tensors.items():
                with problems.collecting(f"{metadata}: {key}"):
                    tensors[key] = _placed(whole, chunks.pop(key))
        return tensors, copies

    def _declared(self, key: str) -> LazyTensor:
        """Return the tensor as the metadata describes it, with its boxes but no data."""
        entries = self._tensors[key]
        shapes = {sizes(entry["size"]) for entry in entries}
        if len(shapes) > 1:
            raise UnshardError(
                "the ranks saved it with different shapes, so each held a share that records no "
                "place. Save DTensors, or the whole state dict."
            )
        places = tuple(map(place_of, entries[0]["chunks"]))
        if len(entries) > 1:
            places = tuple({place_of(c): None for entry in entries for c in entry["chunks"]})
        return _without_data(shapes.pop(), _dtype(entries[0]), places)

    def _chunks(
        self, tensors: dict[str, LazyTensor], problems: Problems
    ) -> Iterator[tuple[str, Shape, Chunk]]:
        """Yield the key, the corner and the bytes of each chunk of these tensors."""
        if self._is_safetensors(tensors):
            log.debug("%s: the chunks are serialised as safetensors", self.folder)
            return self._safetensors_chunks(tensors, problems)

        def files() -> Iterator[Wanted]:
            for name, file in self._files.items():
                rows = zip(file.starts, file.sizes, file.keys, file.corners)
                if wanted := sorted(compress(rows, map(tensors.__contains__, file.keys))):
                    with problems.collecting(str(self._paths[name])):
                        yield Wanted(self._paths[name], _end(file), wanted)

        found = read_chunks(files(), problems)
        return ((key, corner, chunk) for (_, _, key, corner), chunk in found)

    def _is_safetensors(self, tensors: dict[str, LazyTensor]) -> bool:
        """Tell by one chunk's size: an archive is always longer than the values in it."""
        for file in self._files.values():
            for key, corner, size in zip(file.keys, file.corners, file.sizes):
                if key in tensors:
                    for piece in tensors[key].pieces:
                        if tuple(side.start for side in piece.box) == corner:
                            return size == prod(piece.shape) * tensors[key].dtype.size
        return False

    def _safetensors_chunks(
        self, tensors: dict[str, LazyTensor], problems: Problems
    ) -> Iterator[tuple[str, Shape, Chunk]]:
        # Every tensor of a file is recorded at the start of the file's one safetensors block.
        starts = {
            name: start
            for name, file in self._files.items()
            for key, start in zip(file.keys, file.starts)
            if key in tensors
        }
        for _, fetch in read_ahead(lambda n: read_pieces(self._paths[n], starts[n]), starts):
            with problems.collecting():
                for key, corner, piece in fetch():
                    blob = piece.pieces[0].store if piece.pieces else None
                    if key in tensors and isinstance(blob, Blob):
                        yield key, corner, Chunk(piece, blob)


def _metadata_paths(folder: StoragePath) -> list[StoragePath]:
    """Return the one `.metadata`, or each rank's own, and refuse a folder that lacks any."""
    names = names_in(folder)
    ranks = {int(found[1]): found[0] for found in map(_RANK_METADATA.fullmatch, names) if found}
    if METADATA in names and ranks:
        raise UnshardError(
            f"{folder} holds both {METADATA} and {ranks[min(ranks)]}, which are from different "
            "saves. Delete the metadata of the older save."
        )
    if METADATA in names:
        return [folder / METADATA]
    if not ranks:
        raise UnshardError(
            f"{folder} has shards but no {METADATA}: the save never finished, or a copy left "
            "out hidden files. Copy the folder itself, not `*`, or use another save."
        )
    writers = {int(found[1]) for found in map(_RANK_SHARD.fullmatch, names) if found}
    if absent := set(range(max({*ranks, *writers}) + 1)) - ranks.keys():
        raise UnshardError(
            f"{folder} lacks the metadata of rank {spans(absent)} (__{min(absent)}.metadata): the "
            "save never finished, or the files are on another machine. Gather all ranks' files."
        )
    log.debug("%s was saved without collectives, by %d ranks", folder, len(ranks))
    return [folder / ranks[rank] for rank in sorted(ranks)]


def _dtype(entry: dict[str, Any]) -> DType:
    properties = entry["properties"]
    return dtype_of(properties.fields["dtype"] if properties.fields else properties.state[0])


@lru_cache(maxsize=64)
def _without_data(shape: Shape, dtype: DType, places: tuple[Place, ...]) -> LazyTensor:
    """Return a tensor whose pieces have these boxes and no store. Like layers share the result."""
    pieces = []
    for corner, size in places:
        if not len(corner) == len(size) == len(shape):
            raise ValueError
        if all(size):
            box = tuple(map(range, corner, map(add, corner, size)))
            pieces.append(Piece(box, None, 0, row_major(size)))
    tensor = LazyTensor(shape, dtype, tuple(pieces))
    if fault := tiling_fault(tensor):
        raise UnshardError(f"{fault}. The save is incomplete or damaged; use another.")
    return tensor


def _end(file: Contents) -> int:
    """Return where a file's last chunk ends, and refuse chunks that share bytes."""
    order = np.argsort(file.starts)
    starts = np.asarray(file.starts)[order]
    ends = starts + np.asarray(file.sizes)[order]
    if (starts[1:] < ends[:-1]).any():
        raise UnshardError(f"{METADATA} gives two chunks in it the same bytes. Use another save.")
    return int(ends[-1])


def _as_tensor(chunk: Chunk) -> LazyTensor:
    like, (piece,) = chunk.like, chunk.like.pieces
    return LazyTensor.view(chunk.blob, like.shape, like.dtype, piece.offset, piece.strides)


def _placed(whole: LazyTensor, chunks: dict[Shape, Chunk]) -> LazyTensor:
    """Give each box of a declared tensor the bytes of the chunk at its corner."""
    pieces = []
    for box, *_ in whole.pieces:
        corner, shape = tuple([side.start for side in box]), tuple(map(len, box))
        if corner not in chunks:
            raise UnshardError(f"no file holds its chunk at {list(corner)}. Use another save.")
        like, blob = chunks[corner]
        if like.shape != shape or like.dtype is not whole.dtype:
            raise UnshardError(
                f"its chunk at {list(corner)} is {like.dtype} {list(like.shape)}, not "
                f"{whole.dtype} {list(shape)}. The shards are misnamed or from another save."
            )
        pieces.append(Piece(box, blob, like.pieces[0].offset, like.pieces[0].strides))
    return LazyTensor(whole.shape, whole.dtype, tuple(pieces))
