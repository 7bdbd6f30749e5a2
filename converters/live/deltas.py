"""Send the elements that changed since a baseline from their owners to the receivers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from unshard.converters.live.baseline import Baseline, Watched
from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.replica_groups import Ranks, ReplicaGroups
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.live.stream import WholeTensors
from unshard.converters.live.torch_tensors import torch_dtype
from unshard.converters.tensors.dtypes import DTYPES
from unshard.converters.tensors.lazy import Held, LazyTensor, concat


class Change(NamedTuple):
    """The elements of one exported tensor that changed."""

    name: str
    shape: tuple[int, ...]
    indices: torch.Tensor
    """Rising positions in the flattened tensor: int32, or int64 above 2**31 elements."""
    values: torch.Tensor


class _Run(NamedTuple):
    """One block's changes, at the byte `start` of what its owner sends in a parcel."""

    owner: int
    start: int
    elements: int


@dataclass
class _Parcel:
    """The changes of several tensors, which travel as one run of bytes from each owner."""

    tensors: list[tuple[Watched, list[_Run]]] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """The bytes from each owner."""


class Transfer:
    """One comparison with the baseline, and the buckets that bring its changes to the receivers."""

    def __init__(
        self,
        model: LiveModel,
        baseline: Baseline,
        to: tuple[int, ...],
        bucket_size: int,
        device: torch.device,
    ) -> None:
        counts, own = baseline.compare(model)
        totals = ((t, sum(counts[t.blocks.start : t.blocks.stop])) for t in baseline.tensors)
        self.changed = [(tensor, total) for tensor, total in totals if total]
        """Each tensor that changed, with its number of changed elements. All ranks know this."""
        # Unpacking a parcel copies it and may sort it, so a parcel is smaller than a bucket.
        self._parcels = _parcels(self.changed, baseline, counts, bucket_size // 8)
        owners, ranks = ReplicaGroups([[rank] for rank in range(model.group.size)]), Ranks(to)
        data = list(_as_tensors(self._parcels))
        deliveries = (Delivery(tensor, ranks) for tensor in data)
        self.buckets = schedule(deliveries, owners, model.group.rank, bucket_size // 2)
        self.exchange = Exchange(model.group, owners, [own], device)
        self.sink = WholeTensors(data, device)

    def arrived(self) -> Iterator[Change]:
        """Yield the changes in the parcels that have arrived since the last call."""
        while self.sink.whole:
            number, data = self.sink.whole.popleft()
            parcel = self._parcels[number]
            sent = dict(zip(parcel.sizes, data.view(-1).split_with_sizes([*parcel.sizes.values()])))
            yield from (_unpacked(tensor, runs, sent) for tensor, runs in parcel.tensors)


def _parcels(
    changed: list[tuple[Watched, int]], baseline: Baseline, counts: list[int], most: int
) -> list[_Parcel]:
    parcels, filled = list[_Parcel](), 0
    for tensor, total in changed:
        width = tensor.index_dtype.size + tensor.dtype.size
        if not parcels or filled + total * width > most:
            parcels.append(_Parcel())
            filled = 0
        filled += total * width
        sizes, runs = parcels[-1].sizes, []
        for number in filter(counts.__getitem__, tensor.blocks):
            owner = baseline.blocks[number].owner
            runs.append(_Run(owner, sizes[owner], counts[number]))
            sizes[owner] += counts[number] * width
        parcels[-1].tensors.append((tensor, runs))
    return parcels


def _as_tensors(parcels: list[_Parcel]) -> Iterator[LazyTensor]:
    """Yield each parcel as a column of bytes, which a schedule may cut anywhere."""
    starts: dict[int, int] = defaultdict(int)
    for parcel in parcels:
        parts = []
        for owner, size in parcel.sizes.items():
            parts.append(LazyTensor.view(Held(owner, 0), (size, 1), DTYPES["uint8"], starts[owner]))
            starts[owner] += size
        yield concat(parts)


def _unpacked(tensor: Watched, runs: list[_Run], sent: dict[int, torch.Tensor]) -> Change:
    positions, bits = [], []
    for owner, start, elements in runs:
        middle = start + elements * tensor.index_dtype.size
        positions.append(sent[owner][start:middle])
        bits.append(sent[owner][middle : middle + elements * tensor.dtype.size])
    indices = torch.cat(positions).view(torch_dtype(tensor.index_dtype))
    # As integers, since torch cannot index some of the narrow floats.
    values = torch.cat(bits).view(getattr(torch, f"int{8 * tensor.dtype.size}"))
    if tensor.interleaved:
        indices, order = indices.sort()
        values = values[order]
    return Change(tensor.name, tensor.shape, indices, values.view(torch_dtype(tensor.dtype)))
