"""PyTorch's distributed checkpoint: a `.metadata` pickle, and files of `torch.save` chunks."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from operator import add
from typing import Any

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.files import dcp_metadata
from unshard.converters.files.archive import Archive
from unshard.converters.files.dcp_metadata import Contents, Place, place_of, read_metadata
from unshard.converters.files.fast.chunk_templates import Chunk, Wanted, read_chunks
from unshard.converters.files.torch_file import TorchFile, dtype_of, sizes, well_formed
from unshard.converters.findings import Problems, about
from unshard.converters.gc_pause import gc_paused
from unshard.converters.storage.inputs import inside, names_in, opened, read_ranges
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.coverage import tiling_fault
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import LazyTensor, Piece, Shape, row_major

METADATA = ".metadata"


def is_dcp(names: Sequence[str]) -> bool:
    return METADATA in names or any(name.endswith(".distcp") for name in names)


class Dcp:
    """The metadata of one such folder."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        if METADATA not in names_in(folder):
            raise UnshardError(
                f"{folder} has shards but no {METADATA}: the save never finished, or a copy left "
                "out hidden files. Copy the folder itself, not `*`, or use another save."
            )
        metadata = read_metadata(folder / METADATA)
        self._files, self._planner = metadata.files, metadata.planner
        with about(folder / METADATA), well_formed("checkpoint metadata"):
            if not all(type(key) is str for key in metadata.entries):
                raise ValueError
            self._tensors = {
                key: entry.fields
                for key, entry in metadata.entries.items()
                if entry.kind != "BytesStorageMetadata"
            }
            self.object_keys = [key for key in metadata.entries if key not in self._tensors]
            # Entries can share one list, so the pickle's own limits do not bound this.
            most = dcp_metadata.MOST_CHUNKS
            if sum(len(entry["chunks"]) for entry in self._tensors.values()) > most:
                raise UnshardError(f"it lists over {most:,} chunks, the limit.")
            self._paths = {name: inside(folder, name) for name in self._files}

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

    def files(self) -> list[StoragePath]:
        # These may be deleted, so the metadata's word alone is not enough.
        shards = (path for path in self._paths.values() if path.suffix == ".distcp")
        return [*shards, self.folder / METADATA]

    def saved_object(self, key: str) -> Any:
        """A value that was pickled whole, or `None`."""
        for name, contents in self._files.items():
            if key in contents.keys:
                path, at = self._paths[name], contents.keys.index(key)
                with opened(path) as (fd, _):
                    span = contents.starts[at], contents.sizes[at]
                    return TorchFile(Archive(partial(read_ranges, fd), str(path), *span)).root
        return None

    def tensors(self, keys: Iterable[str], problems: Problems) -> dict[str, LazyTensor]:
        """These tensors. No other entry's chunks are opened; damage goes to `problems`."""
        with gc_paused():
            declared = {}
            for key in keys:
                with problems.noted(f"{self.folder / METADATA}: {key}"), well_formed("tensor"):
                    declared[key] = self._declared(key)
            known = len(problems)
            found = self._chunks(declared, problems)
            if len(problems) == known:
                for key, whole in declared.items():
                    with problems.noted(f"{self.folder / METADATA}: {key}"):
                        declared[key] = _placed(whole, found.pop(key))
            return declared

    def _declared(self, key: str) -> LazyTensor:
        entry = self._tensors[key]
        properties = entry["properties"]
        state = properties.fields["dtype"] if properties.fields else properties.state[0]
        return _empty(sizes(entry["size"]), dtype_of(state), tuple(map(place_of, entry["chunks"])))

    def _chunks(self, keys: Iterable[str], problems: Problems) -> dict[str, dict[Shape, Chunk]]:
        """For each key, the chunk at each corner."""
        found: dict[str, dict[Shape, Chunk]] = {key: {} for key in keys}

        def files() -> Iterator[Wanted]:
            for name, file in self._files.items():
                rows = zip(file.starts, file.sizes, file.keys, file.corners)
                if wanted := sorted(compress(rows, map(found.__contains__, file.keys))):
                    with problems.noted(str(self._paths[name])):
                        yield Wanted(self._paths[name], _end(file), wanted)

        for (_, _, key, corner), chunk in read_chunks(files(), problems):
            found[key][corner] = chunk
        return found


@lru_cache(maxsize=64)
def _empty(shape: Shape, dtype: DType, places: tuple[Place, ...]) -> LazyTensor:
    """A tensor with the boxes that the metadata gives it, and no data yet. Layers share these."""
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
    order = np.argsort(file.starts)
    starts = np.asarray(file.starts)[order]
    ends = starts + np.asarray(file.sizes)[order]
    if (starts[1:] < ends[:-1]).any():
        raise UnshardError(f"{METADATA} gives two chunks in it the same bytes. Use another save.")
    return int(ends[-1])


def _placed(whole: LazyTensor, chunks: dict[Shape, Chunk]) -> LazyTensor:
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
        pieces.append(Piece(box, blob, *like.pieces[0][2:]))
    return LazyTensor(whole.shape, whole.dtype, tuple(pieces))
