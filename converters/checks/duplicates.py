"""Noticing that one rank's file was copied over another's, from the CRCs in the files' metadata."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unshard.converters.hf_model import HfModel
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.tensors.computed import stored_pieces
from unshard.converters.tensors.lazy import Blob

Fingerprint = tuple[int, int]
"""A blob's size and CRC."""
_WIDEST = 8
"""The bytes of the widest element."""


def check_duplicates(model: HfModel) -> None:
    """Record a mismatch for a file whose every shard equals a shard that another file gives.

    Trained shards are never equal, so the model would have some twice and lack others.
    """
    largest: dict[str, Blob] = {}
    for blob in _blobs(model):
        if blob.size > largest.setdefault(blob.path, blob).size:
            largest[blob.path] = blob
    if len(largest) < 2:
        return
    # Only a file that holds another's largest shard can hold all of that file's shards.
    holders: dict[Fingerprint, set[str]] = {(b.size, b.crc): set() for b in largest.values()}
    for blob in _blobs(model):
        if (paths := holders.get((blob.size, blob.crc))) is not None:
            paths.add(blob.path)
    suspects = {path for paths in holders.values() if len(paths) > 1 for path in paths}
    if not suspects:
        return
    shards: dict[str, dict[Fingerprint, Blob]] = defaultdict(dict)
    for blob in _blobs(model):
        if blob.path in suspects:
            shards[blob.path][blob.size, blob.crc] = blob
    with Reader() as reader:
        for path, own in sorted(shards.items()):
            for other in sorted(holders[largest[path].size, largest[path].crc] - {path}):
                theirs = shards[other]
                pairs = ((blob, theirs[key]) for key, blob in own.items())
                if own.keys() <= theirs.keys() and any(_are_twins(reader, *p) for p in pairs):
                    model.findings.mismatch(
                        f"every shard that {path} gives is also in {other}, though their ranks "
                        "hold different weights, so one file seems to be a copy of the other"
                    )
                    return


def _blobs(model: HfModel) -> Iterator[Blob]:
    """Yield the blobs that have a CRC. The head is left out, since it may equal the embedding."""
    for name, tensor in model.all_tensors.items():
        if name != model.roles.get("lm_head"):
            for piece in stored_pieces(tensor):
                if isinstance(piece.store, Blob) and piece.store.crc:
                    yield piece.store


def _are_twins(reader: Reader, first: Blob, second: Blob) -> bool:
    """Tell whether two blobs begin with the same bytes, and not just with one repeated value."""
    a, b = (np.empty(min(first.size, BLOCK), np.uint8) for _ in range(2))
    reader.read_stretch(first, first.start, a)
    reader.read_stretch(second, second.start, b)
    return np.array_equal(a, b) and not np.array_equal(a[_WIDEST:], a[:-_WIDEST])
