"""Whether tensors that should be copies of each other are."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from unshard.arch.errors import listing
from unshard.converters.findings import Findings, Mismatch
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.reading.workers import run_queues
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.lazy import Box, LazyTensor, blocks
from unshard.converters.tensors.numpy_math import Array

_SAMPLE = 8192
_FAR = 0.5
"""Drift moves a copy by less than this share of its size; unrelated values are 1.4 apart."""


def distances(
    replicas: Iterable[Replica], workers: int | None, sample: bool = False
) -> dict[str, float]:
    """Those that differ, each with how far apart its first unequal block is, relative to its size.

    With `sample`, only each one's first elements are read.
    """
    found: dict[str, float] = {}

    def tasks() -> Iterator[tuple[Replica, Box]]:
        for replica in replicas:
            kept, copy = replica.kept, replica.copy
            if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
                found[replica.name] = float("inf")
                continue
            most = _SAMPLE if sample else BLOCK // max(kept.dtype.size, 4)
            for box in islice(blocks(kept.shape, most), 1 if sample else None):
                yield replica, box
                if replica.name in found:
                    break

    def compare(reader: Reader, task: tuple[Replica, Box]) -> None:
        (name, kept, copy, *_), box = task
        a, b = reader.pair(kept.crop(box), copy.crop(box))
        if not _same_bits(a, b):
            with np.errstate(all="ignore"):
                x, y = (
                    np.nan_to_num(reader.math.floats(bits, kept.dtype)).reshape(-1)
                    for bits in (a, b)
                )
                gap = np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y))
            found[name] = max(found.get(name, 0.0), float(np.nan_to_num(gap)))

    run_queues([tasks()], compare, workers, small=sample)
    return dict(sorted(found.items()))


def _same_bits(a: Array, b: Array) -> bool:
    a, b = a.reshape(-1), b.reshape(-1)
    if not a.nbytes % 8:
        a, b = a.view(np.uint64), b.view(np.uint64)  # Fewer and wider steps.
    return not np.count_nonzero(a != b)


def equal(a: LazyTensor, b: LazyTensor, workers: int | None = None) -> bool:
    return not distances([Replica("", a, b)], workers if a.nbytes > BLOCK else 1)


def check_copies(
    replicas: Iterable[Replica], workers: int | None, findings: Findings, whole: bool
) -> None:
    """Copies that Megatron or a device mesh declares are only sampled, unless `whole`."""
    declared = [replica for replica in replicas if not replica.inferred]
    if names := distances((replica for replica in replicas if replica.inferred), workers):
        findings.problems.append(
            f"ranks hold different values for {listing(names, 4)}, which by their shapes are "
            "copies of each other. They may be split over an axis that the checkpoint does not "
            "show, as experts can be. Check the config, and that all files are from one save."
        )
        return
    apart = distances(declared, workers, sample=not whole)
    own = {replica.name for replica in declared if replica.statistic}
    if far := [name for name, gap in apart.items() if gap > _FAR and name not in own]:
        text = (
            f"the ranks' copies of {listing(far, 4)} have little in common, so they are shards, "
            "or from different saves"
        )
        findings.mismatches.append(Mismatch(text, moves_rows=True))
    if apart:
        findings.lose(
            f"The ranks' copies of {listing(apart, 4)} have drifted apart; the first is used."
        )
