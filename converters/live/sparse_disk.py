"""Write changes as a patch file in vLLM's `sparse_disk/1` format.

A patch is a safetensors file. The changes of all tensors of one dtype form a group `g`, whose
tensors `g.indices` and `g.values` join theirs. The header's `patches` says which part is whose.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.safetensors import make_header
from unshard.converters.live.baseline import Watched
from unshard.converters.live.deltas import Transfer
from unshard.converters.live.torch_tensors import as_bytes, torch_dtype
from unshard.converters.storage.paths import as_url, forget, on_disk
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import DType
from unshard.converters.writers.new_files import NewFile, created, writing


def patch_path(folder: StoragePath, version: int) -> StoragePath:
    """Return the file for a version, and refuse a version that has been written."""
    if type(version) is not int or not 0 < version < 10**12:
        raise UnshardError(
            f"version is {version!r}. Give a whole number: the server's first weights are 0 by "
            "default, and each patch is one more than the last."
        )
    path = folder / f"patch-{version:012d}.safetensors"
    forget(folder)
    if path.exists():
        raise UnshardError(
            f"{path} exists, and a server may have applied it. Give the next version, or an "
            "empty folder for a new run."
        )
    return path


class _Layout:
    """Where the changes of each tensor go in the file."""

    def __init__(self, changed: Sequence[tuple[Watched, int]]) -> None:
        groups: dict[DType, list[tuple[Watched, int]]] = defaultdict(list)
        for tensor, count in changed:
            groups[tensor.dtype].append((tensor, count))
        patches: list[dict[str, Any]] = []
        arrays: list[tuple[int, str, DType, list[tuple[Watched, int]]]] = []
        for number, (dtype, members) in enumerate(groups.items()):
            patches += (
                {"name": tensor.name, "shape": tensor.shape, "group": number, "count": count}
                for tensor, count in members
            )
            widest = max((tensor.index_dtype for tensor, _ in members), key=lambda d: d.size)
            arrays += (number, "indices", widest, members), (number, "values", dtype, members)
        arrays.sort(key=lambda array: -array[2].size)  # Wider types go first, to be aligned.
        self.header = make_header(
            [(f"{n}.{kind}", dtype, (sum(c for _, c in own),)) for n, kind, dtype, own in arrays],
            {"format": "sparse_disk/1", "patches": json.dumps(patches)},
        )
        self.places: dict[tuple[str, str], tuple[int, DType]] = {}
        self.size = len(self.header)
        for _, kind, dtype, members in arrays:
            for tensor, count in members:
                self.places[tensor.name, kind] = self.size, dtype
                self.size += count * dtype.size


def write_patch(transfer: Transfer, path: StoragePath) -> None:
    """Write a transfer whose receiver is the first rank. Every rank must call this."""
    group, layout = transfer.exchange.group, _Layout(transfer.changed)
    with ExitStack() as stack:
        file = None
        with group.sync_errors_slow():
            if group.rank == 0:
                file = stack.enter_context(_patch_file(path, layout))
        with closing(transfer.exchange.rounds(transfer.buckets, transfer.sink)) as rounds:
            for _ in rounds:
                group.run_slow(partial(_write_arrived, transfer, layout, file, path))
        with group.sync_errors_slow():
            stack.close()
    forget(path.parent)


@contextmanager
def _patch_file(path: StoragePath, layout: _Layout) -> Iterator[NewFile]:
    """Yield the new file, which no server can open until it is whole.

    An upload appears only at its end. On a disk the header is written last, and the file is made
    in place, because mounted buckets cannot rename.
    """
    file: Any = None
    try:
        with created(path, fsync=True, size=layout.size) as file:
            if as_url(path):
                with writing(path):
                    file.write(layout.header, 0)
            yield file
            if not as_url(path):
                with writing(path):
                    file.write(layout.header, 0)
    except BaseException:
        if file is not None and not as_url(path):
            with suppress(OSError):
                on_disk(path).unlink()
        raise


def _write_arrived(
    transfer: Transfer, layout: _Layout, file: NewFile | None, path: StoragePath
) -> None:
    for change in transfer.arrived():
        assert file is not None
        for kind, data in ("indices", change.indices), ("values", change.values):
            start, dtype = layout.places[change.name, kind]
            with writing(path):
                file.write(as_bytes(data.to(torch_dtype(dtype))).numpy().data, start)
