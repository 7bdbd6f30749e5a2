"""Noticing that one rank's file was copied over another's.

Trained shards are never equal, so such a model would have some shards twice and lack others. The
CRCs in the files' metadata show that. Where there are none, the shards' first bytes are compared.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from unshard.converters.hf_model import HfModel
from unshard.converters.reading.reader import Reader
from unshard.converters.storage.paths import path_of
from unshard.converters.tensors.computed import stored_pieces
from unshard.converters.tensors.lazy import Blob

Fingerprint = tuple[int, int]
"""A blob's size, and its CRC or else its place in its file."""
_WIDEST = 8
"""The bytes of the widest element."""
_SAMPLE = 64 << 10


def check_duplicates(model: HfModel) -> None:
    """Record a mismatch for a file whose every shard equals a shard that another file gives."""
    with Reader() as reader:
        for path, other in _duplicates(model, reader):
            # Ranks may seed their shares of an adapter alike, so there the files must match too.
            if model.origin.adapted and _size_of(model, path) != _size_of(model, other):
                continue
            model.findings.mismatch(
                f"every shard that {path} gives is also in {other}, though their ranks hold "
                "different weights, so one file seems to be a copy of the other"
            )
            return


def _size_of(model: HfModel, path: str) -> int:
    return model.origin.versions[path_of(path)].size


def _duplicates(model: HfModel, reader: Reader) -> Iterator[tuple[str, str]]:
    """Yield each file that seems to be a copy, with the file that has all of its shards."""
    largest: dict[str, Blob] = {}
    for blob in _blobs(model):
        if blob.size > largest.setdefault(blob.path, blob).size:
            largest[blob.path] = blob
    if len(largest) < 2:
        return
    # Only a file that holds another's largest shard can hold all of that file's shards.
    rivals = _rivals_by_crc(model, [blob for blob in largest.values() if blob.crc])
    rivals |= _rivals_by_sample(reader, [blob for blob in largest.values() if not blob.crc])
    suspects = {*rivals, *(other for others in rivals.values() for other in others)}
    if not suspects:
        return
    shards: dict[str, dict[Fingerprint, Blob]] = defaultdict(dict)
    for blob in _blobs(model):
        if blob.path in suspects:
            shards[blob.path][blob.size, blob.crc or blob.start] = blob
    for path, others in sorted(rivals.items()):
        for other in sorted(others):
            own, theirs = shards[path], shards[other]
            pairs = ((blob, theirs[key]) for key, blob in own.items())
            if own.keys() <= theirs.keys() and _are_twins(reader, pairs):
                yield path, other


def _rivals_by_crc(model: HfModel, largest: list[Blob]) -> dict[str, set[str]]:
    """Return, for each file, the other files that hold a shard with its largest shard's CRC."""
    holders: dict[Fingerprint, set[str]] = {(blob.size, blob.crc): set() for blob in largest}
    if holders:
        for blob in _blobs(model):
            if (paths := holders.get((blob.size, blob.crc))) is not None:
                paths.add(blob.path)
    rivals = {blob.path: holders[blob.size, blob.crc] - {blob.path} for blob in largest}
    return {path: others for path, others in rivals.items() if others}


def _rivals_by_sample(reader: Reader, largest: list[Blob]) -> dict[str, set[str]]:
    """Return, for each file, an earlier file whose largest shard has the same place and start."""
    by_place = defaultdict(list)
    for blob in sorted(largest):
        by_place[blob.start, blob.size].append(blob)
    rivals = {}
    for blobs in by_place.values():
        if len(blobs) > 1:
            first: dict[bytes, str] = {}
            for blob in blobs:
                if (other := first.setdefault(_sample(reader, blob), blob.path)) != blob.path:
                    rivals[blob.path] = {other}
    return rivals


def _blobs(model: HfModel) -> Iterator[Blob]:
    """Yield the model's blobs. The head is left out, since it may equal the embedding."""
    # Without CRCs the search needs reads, which only files of several ranks are worth.
    has_ranks = any(size > 1 for size in model.origin.parallel_sizes.values())
    for name, tensor in model.all_tensors.items():
        if name != model.roles.get("lm_head"):
            for piece in stored_pieces(tensor):
                if isinstance(piece.store, Blob) and (piece.store.crc or has_ranks):
                    yield piece.store


def _are_twins(reader: Reader, pairs: Iterable[tuple[Blob, Blob]]) -> bool:
    """Tell whether the blobs of each pair are equal, and do not all hold one repeated value."""
    varies = False
    for first, second in pairs:
        if varies and first.crc:
            continue  # Their equal CRCs say enough.
        sample = _sample(reader, first)
        if sample != _sample(reader, second):
            return False
        varies = varies or sample[_WIDEST:] != sample[:-_WIDEST]
    return varies


def _sample(reader: Reader, blob: Blob) -> bytes:
    start = np.empty(min(blob.size, _SAMPLE), np.uint8)
    reader.read_stretch(blob, blob.start, start)
    return start.tobytes()
