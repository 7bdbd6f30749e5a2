"""Read a source's files into this rank's parameters, each byte once for a whole TP group.

A rank's columns of a matrix lie in short runs, and storage fetches all that is between them. So
each rank of a Megatron TP group reads a band of whole rows, and the group gathers the bands.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from unshard.arch.megatron.modules import EXPERT
from unshard.converters.live import modules
from unshard.converters.live.fills import Fill
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_tensors import from_bytes, torch_dtype
from unshard.converters.reading.reader import TASK, Reader, boxes
from unshard.converters.tensors.lazy import LazyTensor


class _Read(NamedTuple):
    values: LazyTensor
    target: LazyTensor
    band_rows: int = 0
    """For a band: `target` takes this many rows from each member of the group in turn."""

    @property
    def nbytes(self) -> int:
        """The read's size. A band counts in full, so that all members count alike."""
        if self.band_rows:
            return self.band_rows * self.values.shape[1] * self.values.dtype.size
        return self.values.nbytes


def read_parameters(model: LiveModel, fills: Iterable[Fill]) -> None:
    """Read the fills into the parameters. Every rank must call this."""
    tp_groups = _tp_groups(model)
    own: list[Fill] = []
    banded: dict[str, list[_Read]] = {"tp": [], "etp": []}
    for fill in fills:
        axis = "etp" if EXPERT.fullmatch(fill.name) else "tp"
        bands = list(_bands(model, fill, tp_groups[axis])) if axis in tp_groups else []
        banded[axis] += bands
        if not bands:
            own.append(fill)
    with Reader() as reader:
        with model.group.sync_errors_slow():
            for batch in _batches(read for fill in own for read in _shares(model, fill)):
                for read, data in zip(batch, _read(reader, batch)):
                    _put(model, read, _typed(data, read.values))
        for axis, reads in banded.items():
            # TP groups work apart from each other, and then wait for the slowest.
            with model.group.sync_errors_slow():
                for batch in _batches(reads):
                    group = tp_groups[axis]
                    for read, data in zip(batch, group.run_slow(partial(_read, reader, batch))):
                        _put(model, read, _gathered(read, _typed(data, read.values), group))


def _tp_groups(model: LiveModel) -> dict[str, TorchGroup]:
    if not model.local.is_megatron:
        return {}
    found = modules.process_groups(model.local.chunks[0])
    return {axis: TorchGroup(found[axis]) for axis in ("tp", "etp") if axis in found}


def _shares(model: LiveModel, fill: Fill) -> Iterator[_Read]:
    """Yield the reads of just those pieces of a parameter that this rank holds."""
    for piece in filter(model.views, fill.target.pieces):
        own, place = fill.values.crop(piece.box), fill.target.crop(piece.box)
        yield from (_Read(own.crop(box), place.crop(box)) for box in boxes(own))


def _bands(model: LiveModel, fill: Fill, group: TorchGroup) -> Iterator[_Read]:
    """Yield this rank's bands of a matrix, if the group cuts it across the rows of its file."""
    _, values, target = fill
    if len(values.shape) != 2 or not values.pieces or not _is_cut_over(group, target, model):
        return
    strides = values.pieces[0].strides
    if strides[0] < strides[1]:
        values, target = values.transposed(), target.transposed()
    if target.pieces[0].shape[1] >= values.pieces[0].shape[1]:
        return
    every = range(values.shape[0])
    rows = min(len(next(boxes(values))[0]), -(-len(every) // group.size))
    for start in every[:: rows * group.size]:
        shared = every[start : start + rows * group.size]
        band = values.take(0, shared[group.rank * rows : (group.rank + 1) * rows])
        yield _Read(band, target.take(0, shared), rows)


def _is_cut_over(group: TorchGroup, target: LazyTensor, model: LiveModel) -> bool:
    """Tell whether each member holds some of a tensor, and none holds all of it."""
    holders = [model.plan.replica_groups.holders(piece) for piece in target.pieces]
    if not any(model.group.rank in held for held in holders):
        return False
    members = map(model.group.global_ranks.index, group.global_ranks)
    return all(0 < sum(rank in held for held in holders) < len(holders) for rank in members)


def _batches(reads: Iterable[_Read]) -> Iterator[list[_Read]]:
    batch, size = [], 0
    for read in reads:
        batch.append(read)
        if (size := size + read.nbytes) >= TASK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read(reader: Reader, batch: list[_Read]) -> list[NDArray[np.uint8]]:
    tensors = [read.values for read in batch]
    with reader.expecting(tensors):
        return [reader.read(tensor).reshape(-1).view(np.uint8) for tensor in tensors]


def _typed(data: NDArray[np.uint8], like: LazyTensor) -> torch.Tensor:
    return from_bytes(torch.from_numpy(data), like.dtype, like.shape)


def _gathered(read: _Read, band: torch.Tensor, group: TorchGroup) -> torch.Tensor:
    shape = group.size, read.band_rows, read.values.shape[1]
    bands = torch.empty(shape, dtype=torch_dtype(read.values.dtype), device=group.device)
    own = torch.zeros_like(bands[0])
    own[: len(band)] = band
    dist.all_gather(list(bands.view(torch.uint8)), own.view(torch.uint8), group.process_group)
    return bands.flatten(0, 1)


def _put(model: LiveModel, read: _Read, block: torch.Tensor) -> None:
    for piece in read.target.pieces:
        for view in model.views(piece):
            view.copy_(block[piece.slices])
