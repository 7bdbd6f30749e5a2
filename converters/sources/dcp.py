"""PyTorch's distributed checkpoint: a `.metadata` pickle, and files of `torch.save` chunks."""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files import pickles
from unshard.converters.files.archive import Archive
from unshard.converters.files.disk import inside, names_in, opened, read_at
from unshard.converters.files.gc_pause import gc_paused
from unshard.converters.files.torch_file import TorchFile, dtype_of, sizes, well_formed
from unshard.converters.findings import Problems, about
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.lazy import LazyTensor, Piece, Shape, row_major

METADATA = ".metadata"
MOST_CHUNKS = 2_000_000


def is_dcp(names: Sequence[str]) -> bool:
    return METADATA in names or any(name.endswith(".distcp") for name in names)


class _Chunk(NamedTuple):
    key: str
    corner: Shape
    start: int
    size: int


class Dcp:
    """The metadata of one such folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if METADATA not in names_in(folder):
            raise UnshardError(
                f"{folder} has shards but no {METADATA}: the save never finished, or a copy left "
                "out hidden files. Copy the folder itself, not `*`, or use another save."
            )
        with (
            gc_paused(),
            opened(folder / METADATA) as (fd, size),
            well_formed("checkpoint metadata"),
        ):
            pickles.check_size(size)
            fields = _metadata_fields(read_at(fd, 0, size))
            entries = fields["state_dict_metadata"]
            if not all(type(key) is str for key in entries):
                raise ValueError
            self._tensors = {
                key: entry.fields
                for key, entry in entries.items()
                if entry.kind != "BytesStorageMetadata"
            }
            self.object_keys = [key for key in entries if key not in self._tensors]
            # Entries can share one list, so the pickle's own limits do not bound this.
            if sum(len(entry["chunks"]) for entry in self._tensors.values()) > MOST_CHUNKS:
                raise UnshardError(f"it lists over {MOST_CHUNKS:,} chunks, the limit.")
            self._files: dict[str, list[_Chunk]] = defaultdict(list)
            for index, info in fields["storage_data"].items():
                self._note(index.fields, info.fields)
            self._planner = fields.get("planner_data")
            self._paths = {name: inside(folder, name) for name in self._files}

    def _note(self, index: dict[Any, Any], info: dict[Any, Any]) -> None:
        key, name = index["fqn"], info["relative_path"]
        if type(key) is not str or type(name) is not str:
            raise ValueError
        if info.get("transform_descriptors"):
            raise UnshardError("its chunks are compressed. Save it without extensions.")
        corner = () if index.get("offset") is None else sizes(index["offset"])
        self._files[name].append(_Chunk(key, corner, *sizes((info["offset"], info["length"]))))

    @property
    def tensor_keys(self) -> list[str]:
        return list(self._tensors)

    def path_of(self, key: str) -> list[str]:
        """The dict keys that torch joined into `key`."""
        path = self._planner.get(key) if type(self._planner) is dict else None
        if type(path) is tuple and all(type(step) in (str, int) for step in path):
            steps = [str(step) for step in path]
            if steps and ".".join(steps) == key:
                return steps
        return [key]

    def files(self) -> list[Path]:
        # These may be deleted, so the metadata's word alone is not enough.
        shards = (path for path in self._paths.values() if path.suffix == ".distcp")
        return [*shards, self.folder / METADATA]

    def saved_object(self, key: str) -> Any:
        """A value that was pickled whole, or `None`."""
        for name, chunks in self._files.items():
            for chunk in chunks:
                if chunk.key == key:
                    path = str(self._paths[name])
                    with opened(path) as (fd, _):
                        return TorchFile(Archive(fd, path, chunk.start, chunk.size)).root
        return None

    def tensors(self, keys: Iterable[str], problems: Problems) -> dict[str, LazyTensor]:
        """These tensors. No other entry's chunks are opened; damage goes to `problems`."""
        declared = {}
        for key in keys:
            with problems.noted(f"{self.folder / METADATA}: {key}"), well_formed("tensor"):
                declared[key] = self._declared(key)
        found: dict[tuple[str, Shape], LazyTensor] = {}
        known = len(problems)
        for name, chunks in self._files.items():
            if wanted := [chunk for chunk in chunks if chunk.key in declared]:
                with problems.noted():
                    self._open_chunks(name, wanted, found)
        damaged, tensors = len(problems) > known, {}
        for key, whole in declared.items():
            tensors[key] = whole
            if not damaged:
                with problems.noted(f"{self.folder / METADATA}: {key}"):
                    pieces = tuple(_placed(whole, piece, key, found) for piece in whole.pieces)
                    tensors[key] = LazyTensor(whole.shape, whole.dtype, pieces)
        return tensors

    def _declared(self, key: str) -> LazyTensor:
        """A tensor with the boxes that the metadata gives it, and no data yet."""
        entry = self._tensors[key]
        properties = entry["properties"]
        state = properties.fields["dtype"] if properties.fields else properties.state[0]
        shape, dtype = sizes(entry["size"]), dtype_of(state)
        pieces: list[Piece] = []
        for chunk in entry["chunks"]:
            corner, size = sizes(chunk.fields["offsets"]), sizes(chunk.fields["sizes"])
            if not len(corner) == len(size) == len(shape):
                raise ValueError
            if all(size):
                box = tuple(map(range, corner, map(add, corner, size)))
                pieces.append(Piece(box, None, 0, row_major(size)))
        tensor = LazyTensor(shape, dtype, tuple(pieces))
        if fault := tiling_fault(tensor):
            raise UnshardError(f"{fault}. The save is incomplete or damaged; use another.")
        return tensor

    def _open_chunks(
        self, name: str, wanted: list[_Chunk], found: dict[tuple[str, Shape], LazyTensor]
    ) -> None:
        path = str(self._paths[name])
        with opened(path) as (fd, size):
            end = 0
            for chunk in sorted(self._files[name], key=lambda chunk: chunk.start):
                if chunk.start < end:
                    raise UnshardError(
                        f"{METADATA} gives two chunks in it the same bytes. Use another save."
                    )
                end = chunk.start + chunk.size
            if size < end:
                raise UnshardError(
                    f"the file is truncated: it has {size:,} of {end:,} bytes. Copy it again."
                )
            _prefetch(fd, wanted)
            for chunk in wanted:
                with about(chunk.key):
                    file = TorchFile(Archive(fd, path, chunk.start, chunk.size))
                    found[chunk.key, chunk.corner] = file.tensor(file.root)


def _metadata_fields(data: bytes) -> dict[Any, Any]:
    """Megatron may append every rank's save plan, which is as long again and of no use here."""
    needed, found, _ = data.partition(pickle.SHORT_BINUNICODE + b"\x0fall_local_plans")
    if found:
        with suppress(UnshardError):
            early = pickles.loads(needed + pickle.SETITEMS + pickle.BUILD + pickle.STOP)
            if type(early) is pickles.Record and "storage_data" in early.fields:
                return early.fields
    fields: dict[Any, Any] = pickles.loads(data).fields
    return fields


def _placed(
    whole: LazyTensor, piece: Piece, key: str, found: dict[tuple[str, Shape], LazyTensor]
) -> Piece:
    corner = tuple([side.start for side in piece.box])
    stored = found.get((key, corner))
    if stored is None:
        raise UnshardError(f"no file holds its chunk at {list(corner)}. Use another save.")
    if (stored.shape, stored.dtype) != (piece.shape, whole.dtype):
        raise UnshardError(
            f"its chunk at {list(corner)} is {stored.dtype} {list(stored.shape)}, not "
            f"{whole.dtype} {list(piece.shape)}. The shards are misnamed or from another save."
        )
    return Piece(piece.box, *stored.pieces[0][1:])


def _prefetch(fd: int, chunks: list[_Chunk]) -> None:
    """Asks for every header at once, so that a cold or remote disk does not serve them in turn."""
    if hasattr(os, "posix_fadvise"):
        for chunk in chunks:
            if chunk.size > 1 << 16:
                for start in (chunk.start, chunk.start + chunk.size - 2048):
                    os.posix_fadvise(fd, start, 2048, os.POSIX_FADV_WILLNEED)
