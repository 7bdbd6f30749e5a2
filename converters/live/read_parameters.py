"""Reading a source's files into this rank's parameters, each byte once for a whole TP group.

A rank's columns of a matrix lie in short runs, and storage fetches all that is between them. So
each rank of the group reads a band of whole rows, and the group gathers the bands.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from unshard.arch.megatron.modules import EXPERT
from unshard.converters.live import modules
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.load_plan import Fill
from unshard.converters.reading.reader import TASK, Reader, boxes
from unshard.converters.tensors.lazy import LazyTensor


class _Read(NamedTuple):
    values: LazyTensor
    target: LazyTensor
    tp_group: Any = None
    """With a group, `target` takes its members' values in turn, `rows` rows from each."""
    rows: int = 0


def read_parameters(model: LiveModel, fills: Iterable[Fill]) -> None:
    """Collective. A rank that fails still joins its groups' gathers, and raises after the last."""
    groups, failure = modules.process_groups(model.local.chunks[0]), None
    reads = (read for fill in fills for read in _reads(model, fill, groups))
    with Reader() as reader:
        for batch in _batches(reads):
            try:
                blocks = [] if failure else _blocks(reader, [read.values for read in batch])
            except Exception as error:
                blocks, failure = [], error
            for number, read in enumerate(batch):
                block = blocks[number] if blocks else None
                if read.tp_group:
                    block = _gathered(read, block, model.group.device)
                if block is None or failure:
                    continue
                for piece in read.target.pieces:
                    for view in model.views(piece):
                        view.copy_(block[piece.slices])
    if failure:
        raise failure


def _reads(model: LiveModel, fill: Fill, groups: dict[str, Any]) -> Iterator[_Read]:
    name, values, target = fill
    tp_group = groups.get("etp" if EXPERT.fullmatch(name) else "tp")
    if tp_group and len(values.shape) == 2 and _is_cut_over(tp_group, target, model):
        strides = values.pieces[0].strides
        turned = [t.transposed() if strides[0] < strides[1] else t for t in (values, target)]
        if turned[1].pieces[0].shape[1] < turned[0].pieces[0].shape[1]:
            yield from _bands(turned[0], turned[1], tp_group)
            return
    for piece in filter(model.views, target.pieces):
        own, place = values.crop(piece.box), target.crop(piece.box)
        yield from (_Read(own.crop(box), place.crop(box)) for box in boxes(own))


def _is_cut_over(tp_group: Any, target: LazyTensor, model: LiveModel) -> bool:
    """Whether each member holds some of it, and none all. They come to the same answer."""
    replica_groups = [model.prepared.replica_groups(piece) for piece in target.pieces]
    members = dist.get_process_group_ranks(tp_group)
    return all(
        0 < sum(rank in held for held in replica_groups) < len(replica_groups) for rank in members
    )


def _bands(values: LazyTensor, target: LazyTensor, tp_group: Any) -> Iterator[_Read]:
    every, members, own = range(values.shape[0]), tp_group.size(), tp_group.rank()
    rows = min(len(next(boxes(values))[0]), -(-len(every) // members))
    for start in every[:: rows * members]:
        shared = every[start : start + rows * members]
        band = values.take(0, shared[own * rows : (own + 1) * rows])
        yield _Read(band, target.take(0, shared), tp_group, rows)


def _batches(reads: Iterable[_Read]) -> Iterator[list[_Read]]:
    batch, size = [], 0
    for read in reads:
        batch.append(read)
        if (size := size + read.values.nbytes) >= TASK:
            yield batch
            batch, size = [], 0
    yield batch


def _blocks(reader: Reader, tensors: list[LazyTensor]) -> list[torch.Tensor]:
    with reader.expecting(tensors):
        data = [reader.read(tensor).reshape(-1).view(np.uint8) for tensor in tensors]
    return [_typed(torch.from_numpy(own), tensor) for own, tensor in zip(data, tensors)]


def _typed(data: torch.Tensor, like: LazyTensor) -> torch.Tensor:
    dtype = modules.torch_dtype(like.dtype)
    return data.view(dtype).view(like.shape) if len(data) else torch.empty(like.shape, dtype=dtype)


def _gathered(read: _Read, band: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    shape = read.tp_group.size(), read.rows, read.values.shape[1]
    bands = torch.empty(shape, dtype=modules.torch_dtype(read.values.dtype), device=device)
    own = torch.zeros_like(bands[0])
    if band is not None:
        own[: len(band)] = band
    dist.all_gather(list(bands.view(torch.uint8)), own.view(torch.uint8), group=read.tp_group)
    return bands.flatten(0, 1)
