"""Comparing tensors that should be copies of each other."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unshard.arch.errors import listing
from unshard.converters.findings import Findings
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.reading.workers import run_queues
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.lazy import LazyTensor, blocks
from unshard.converters.tensors.numpy_math import Array

_MOST_PAIRS = 128
_FAR = 0.5
"""Drift moves a copy by less than this share of its size; unrelated values are 1.4 apart."""


def distances(replicas: Iterable[Replica], workers: int | None) -> dict[str, float]:
    """Return the copies that differ, each with the relative distance of its first unequal block."""
    found: dict[str, float] = {}

    def pairs() -> Iterator[Replica]:
        for replica in replicas:
            kept, copy = replica.kept, replica.copy
            if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
                found[replica.name] = float("inf")
                continue
            for box in blocks(kept.shape, BLOCK // max(kept.dtype.size, 4)):
                yield Replica(replica.name, kept.crop(box), copy.crop(box))
                if replica.name in found:
                    break

    def compare(reader: Reader, batch: list[Replica]) -> None:
        with reader.expecting([block for pair in batch for block in (pair.kept, pair.copy)]):
            for pair in batch:
                a, b = reader.pair(pair.kept, pair.copy)
                if not _same_bits(a, b):
                    x, y = (reader.math.floats(bits, pair.kept.dtype) for bits in (a, b))
                    found[pair.name] = max(found.get(pair.name, 0.0), _distance(x, y))

    run_queues([_batches(pairs())], compare, workers)
    return dict(sorted(found.items()))


def _batches(pairs: Iterable[Replica]) -> Iterator[list[Replica]]:
    """Put small pairs together, so that slow storage is asked for all of them at once."""
    batch, size = [], 0
    for pair in pairs:
        batch.append(pair)
        size += pair.kept.nbytes
        if size >= BLOCK // 2 or len(batch) >= _MOST_PAIRS:
            yield batch
            batch, size = [], 0
    yield batch


def _distance(a: Array, b: Array) -> float:
    """Return the norm of the difference of two blocks, relative to the larger block's norm."""
    with np.errstate(all="ignore"):
        x, y = np.nan_to_num(a).reshape(-1), np.nan_to_num(b).reshape(-1)
        gap = np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y))
    return float(np.nan_to_num(gap))


def _same_bits(a: Array, b: Array) -> bool:
    a, b = a.reshape(-1), b.reshape(-1)
    if not a.nbytes % 8:
        a, b = a.view(np.uint64), b.view(np.uint64)  # Fewer and wider steps.
    return not np.count_nonzero(a != b)


def equal(a: LazyTensor, b: LazyTensor, workers: int | None = None) -> bool:
    """Tell whether two tensors have the same shape, type and bits."""
    return not distances([Replica("", a, b)], workers if a.nbytes > BLOCK else 1)


def check_copies(replicas: Sequence[Replica], workers: int | None, findings: Findings) -> None:
    """Compare every byte of the tensors that several ranks should hold equal copies of."""
    apart = distances(replicas, workers)
    if undeclared := dict.fromkeys(r.name for r in replicas if r.inferred and r.name in apart):
        findings.problems.append(
            f"ranks hold different values for {listing(undeclared, 4)}, which by their shapes are "
            "copies of each other. They may be split over an axis that the checkpoint does not "
            "show, as experts can be. Check the config, and that all files are from one save."
        )
        return
    statistics = {replica.name for replica in replicas if replica.statistic}
    if differing := [name for name in apart if name not in statistics]:
        unrelated = any(apart[name] > _FAR for name in differing)
        how = "have little in common" if unrelated else "differ"
        cause = "they are shards" if unrelated else "they drifted apart in training"
        text = (
            f"the ranks' copies of {listing(differing, 4)} {how}, so either the files are from "
            f"different saves or {cause} (going on uses the first copy)"
        )
        findings.mismatch(text)
    if apart:
        findings.leave_out(f"The ranks' copies of {listing(apart, 4)} differ; the first is used.")
