"""The whole model's catalogue, from one exchange of every rank's metadata."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.converters.catalogue import Hints
from unshard.converters.dtypes import DTYPES
from unshard.converters.live import modules
from unshard.converters.plan.request import Weights
from unshard.converters.sources import names, settings
from unshard.converters.sources.ranks import Chunk, merge
from unshard.converters.tensors import Held, LazyTensor, Piece, Store


@dataclass(frozen=True)
class Local:
    """This rank's share of the model."""

    chunks: list[Any]
    tensors: list[torch.Tensor]
    description: bytes
    """All that other ranks need to know. Ranks that hold copies give the same one."""

    @classmethod
    def of(cls, models: Any, adapters_only: bool) -> "Local":
        """RL jobs leave the frozen base offloaded while they send its adapters."""
        chunks, tensors, entries = modules.unwrap(models), [], []
        for stage, chunk in enumerate(chunks):
            for name, tensor in modules.named_tensors(chunk):
                if not adapters_only or tensor.requires_grad or ".adapter." in name:
                    modules.check_usable(name, tensor)
                dtype, alpha = modules.dtype_of(tensor), modules.adapter_alpha(chunk, name)
                entries.append((stage, name, tensor.shape, tensor.stride(), dtype.name, alpha))
                tensors.append(tensor.detach())
        described = modules.position(chunks[0]), len(chunks), entries
        return cls(chunks, tensors, zlib.compress(json.dumps(described).encode(), 1))

    @property
    def device(self) -> torch.device | None:
        """The accelerator, if any part of the model is on one."""
        devices = {tensor.device for tensor in self.tensors if not tensor.is_meta}
        return min(devices, key=lambda device: (device.type == "cpu", str(device)), default=None)


class Holders:
    """Which ranks hold a piece."""

    def __init__(self, seats: Sequence[Sequence[int]]) -> None:
        self._seats = seats
        self._copies: dict[Store, list[tuple[int, int, Store]]] = defaultdict(list)

    def note_copy(self, kept: LazyTensor, copy: LazyTensor) -> None:
        for a, b in zip(kept.pieces, copy.pieces):
            if a._replace(store=b.store) == b and a.store != b.store:
                self._copies[a.store].append((a.offset, _last(a), b.store))

    def __call__(self, piece: Piece) -> dict[int, int]:
        """Each such rank, with the number of a tensor that has it."""
        return {rank: s.number for s in self._stores(piece) for rank in self._seats[s.seat]}

    def on(self, rank: int, piece: Piece) -> list[int]:
        """The numbers of all of a rank's tensors that have it."""
        return [store.number for store in self._stores(piece) if rank in self._seats[store.seat]]

    def _stores(self, piece: Piece) -> Iterator[Held]:
        stores, last = [piece.store], _last(piece)
        for store in stores:
            if isinstance(store, Held):
                yield store
                copies = self._copies.get(store, ())
                stores += (s for low, high, s in copies if low <= piece.offset and last <= high)


def _last(piece: Piece) -> int:
    return piece.offset + sum((n - 1) * stride for n, stride in zip(piece.shape, piece.strides))


@dataclass(frozen=True)
class Survey:
    weights: Weights
    holders: Holders
    alphas: Mapping[Store, float]


def survey(descriptions: Sequence[bytes], fields: Mapping[str, Any], hints: Hints) -> Survey:
    seats: dict[bytes, list[int]] = defaultdict(list)
    for rank, description in enumerate(descriptions):
        seats[description].append(rank)
    chunks, alphas = [], {}
    taken: dict[tuple[int, ...], int] = {}
    for seat, (description, ranks) in enumerate(seats.items()):
        position, stages, entries = json.loads(zlib.decompress(description))
        place = {axis: index for axis, (index, _) in position.items()}
        if (other := taken.setdefault(tuple(place.values()), ranks[0])) != ranks[0]:
            raise UnshardError(_unlike(other, ranks[0], descriptions))
        tensors: list[dict[str, LazyTensor]] = [{} for _ in range(stages)]
        for number, (stage, name, shape, strides, dtype, alpha) in enumerate(entries):
            store: Store = Held(seat, number)
            view = LazyTensor.view(store, tuple(shape), DTYPES[dtype], 0, tuple(strides))
            tensors[stage][names.canonical(name)] = view
            if alpha is not None:
                alphas[store] = alpha
        chunks += [Chunk(tensors=held, vpp=stage, **place) for stage, held in enumerate(tensors)]
    catalogue = merge(chunks, hints, {axis: size for axis, (_, size) in position.items()})
    holders = Holders(list(seats.values()))
    for replica in catalogue.replicas:
        kept, copy = replica.kept, replica.copy
        if (kept.shape, kept.dtype) != (copy.shape, copy.dtype):
            catalogue.problems.append(
                f"the ranks' copies of {replica.name} differ in shape or dtype."
            )
        holders.note_copy(kept, copy)
    catalogue.problems.refuse()
    return Survey(Weights(catalogue, settings.from_fields(fields)), holders, alphas)


def _unlike(a: int, b: int, descriptions: Sequence[bytes]) -> str:
    first, second = (
        {entry[1]: entry for entry in json.loads(zlib.decompress(descriptions[rank]))[2]}
        for rank in (a, b)
    )
    odd = sorted(name for name in first | second if first.get(name) != second.get(name))
    return (
        f"ranks {a} and {b} should hold copies of one model, but differ in "
        f"{', '.join(odd[:4]) or 'their layout'}. Build the same model on every rank."
    )
