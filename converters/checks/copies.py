"""Whether tensors that should be copies of each other are."""

from collections.abc import Iterable, Iterator
from itertools import islice

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.catalogue import Replica
from unshard.converters.files.reader import BLOCK
from unshard.converters.tensors import Box, blocks
from unshard.converters.values import Values
from unshard.converters.workers import run_queues

_SAMPLE = 8192


def differing(replicas: Iterable[Replica], workers: int | None, sample: bool = False) -> list[str]:
    """The names of those that differ. With `sample`, only each one's first elements are read."""
    found: set[str] = set()

    def tasks() -> Iterator[tuple[Replica, Box]]:
        for replica in replicas:
            kept, copy = replica.kept, replica.copy
            if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
                found.add(replica.name)
                continue
            most = _SAMPLE if sample else BLOCK // kept.dtype.size
            for box in islice(blocks(kept.shape, most), 1 if sample else None):
                if replica.name in found:
                    break
                yield replica, box

    def compare(values: Values, task: tuple[Replica, Box]) -> None:
        replica, box = task
        kept = values.read(replica.kept.crop(box), "block")
        if (kept != values.read(replica.copy.crop(box), "copy")).any():
            found.add(replica.name)

    # Samples are too small for threads to help.
    run_queues([tasks()], compare, 1 if sample else workers)
    return sorted(found)


def check_replicas(replicas: list[Replica], workers: int | None) -> list[str]:
    """Refuses if a shard was taken for a copy. Returns the names of true copies that drifted."""
    if names := differing((replica for replica in replicas if replica.inferred), workers):
        raise UnshardError(
            f"ranks hold different values for {listing(names, 4)}, which by their shapes are "
            "copies of each other. Check the config, and that all files are from one save."
        )
    return differing((r for r in replicas if not r.inferred), workers, sample=True)
