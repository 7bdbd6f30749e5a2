"""The whole model's catalogue, from what each rank says of its own share."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import JOINED_MODULES, canonical
from unshard.arch.names.adapters import factor_of
from unshard.converters.configs import run_args
from unshard.converters.live import modules
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.options import LoraMode
from unshard.converters.sources.catalogue import Catalogue, ModelChunk
from unshard.converters.tensors.dtypes import DTYPES
from unshard.converters.tensors.lazy import Held, LazyTensor, Store, row_major

AXES = "tp", "pp", "ep", "etp"
Place = tuple[int, ...]
"""A rank's index on each of `AXES`."""


@dataclass
class Local:
    """This rank's share of the model."""

    chunks: list[Any]
    names: list[str]
    tensors: list[torch.Tensor]
    place: Place
    description: bytes
    """Names, shapes and sizes. Ranks of one pipeline stage mostly give the same one."""
    _plain: dict[int, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Any, lora: LoraMode) -> "Local":
        """RL jobs leave the frozen base offloaded while they send its adapters."""
        chunks, tensors, entries = modules.unwrap(models), [], []
        for stage, chunk in enumerate(chunks):
            for name, tensor in modules.named_tensors(chunk):
                if lora != "adapter" or tensor.requires_grad or factor_of(name, megatron=True):
                    modules.check_usable(name, tensor)
                quantised, shape = modules.is_quantised(tensor), tuple(tensor.shape)
                dtype = modules.dtype_of(tensor)
                alpha = None if lora == "base" else modules.adapter_alpha(chunk, name)
                strides = row_major(shape) if quantised else tensor.stride()
                entries.append((stage, name, shape, strides, dtype.name, alpha))
                tensors.append(tensor if quantised else tensor.detach())
        position = modules.position(chunks[0])
        sizes = {axis: position[axis][1] for axis in AXES}
        description = describe(sizes, len(chunks), modules.packages(chunks), entries)
        place = tuple(position[axis][0] for axis in AXES)
        names = [entry[1] for entry in entries]
        return cls(chunks, names, tensors, place, description)

    def __getitem__(self, number: int) -> torch.Tensor:
        """Plain values. One quantised parameter at a time is kept in that form."""
        tensor = self.tensors[number]
        if type(tensor) is torch.Tensor or not modules.is_quantised(tensor):
            return tensor
        if number not in self._plain:
            self._plain.clear()
            with torch.no_grad():
                self._plain[number] = tensor.dequantize().to(tensor.dtype).contiguous()
        return self._plain[number]

    @property
    def device(self) -> torch.device | None:
        """The accelerator, if any part of the model is on one."""
        devices = {tensor.device for tensor in self.tensors if not tensor.is_meta}
        return min(devices, key=lambda device: (device.type == "cpu", str(device)), default=None)


def describe(sizes: dict[str, int], stages: int, packages: list[str], entries: list[Any]) -> bytes:
    return zlib.compress(json.dumps([sizes, stages, packages, entries]).encode(), 1)


def share(group: TorchGroup, local: Local) -> list[tuple[Place, bytes]]:
    """Every rank's place and description. Each distinct description travels once."""
    digest = int.from_bytes(sha256(local.description).digest()[:7], "little")
    rows, found = group.table([digest, *local.place]), {}
    for rank, (digest, *_) in enumerate(rows):
        if digest not in found:
            found[digest] = group.first(local.description, rank)
    return [(tuple(place), found[digest]) for digest, *place in rows]


@dataclass(frozen=True)
class Survey:
    catalogue: Catalogue
    groups: list[tuple[int, ...]]
    """The ranks of each replica group."""
    alphas: Mapping[Store, float]


def survey(ranks: Sequence[tuple[Place, bytes]], fields: Mapping[str, Any]) -> Survey:
    groups: dict[Place, list[int]] = defaultdict(list)
    for rank, (place, description) in enumerate(ranks):
        groups[place].append(rank)
        if description != ranks[groups[place][0]][1]:
            raise UnshardError(_unlike(groups[place][0], rank, ranks))
    read = {text: json.loads(zlib.decompress(text)) for text in {text for _, text in ranks}}
    alphas: dict[Store, float] = {}
    catalogue = Catalogue(naming="megatron", layout=read[ranks[0][1]][0])
    for group, (place, members) in enumerate(groups.items()):
        _, stages, _, entries = read[ranks[members[0]][1]]
        catalogue.chunks += _chunks(group, place, stages, entries, fields, alphas)
    code = {module for _, _, used, _ in read.values() for module in used}
    run = {k: v for k, v in run_args.from_fields(fields, code).items() if k != run_args.PRODUCER}
    catalogue.settings, catalogue.producer = run, run_args.producer_of(code)
    return Survey(catalogue, list(map(tuple, groups.values())), alphas)


def _chunks(
    group: int,
    place: Place,
    stages: int,
    entries: list[Any],
    fields: Mapping[str, Any],
    alphas: dict[Store, float],
) -> Iterator[ModelChunk]:
    tensors: list[dict[str, LazyTensor]] = [{} for _ in range(stages)]
    for number, (stage, name, shape, strides, dtype, alpha) in enumerate(entries):
        store = Held(group, number)
        view = LazyTensor.view(store, tuple(shape), DTYPES[dtype], 0, tuple(strides))
        tensors[stage].update(_apart(canonical(name), view, fields))
        if alpha is not None:
            alphas[store] = alpha
    for stage, held in enumerate(tensors):
        yield ModelChunk(tensors=held, vpp=stage, **dict(zip(AXES, place)))


def _apart(
    name: str, tensor: LazyTensor, fields: Mapping[str, Any]
) -> Iterator[tuple[str, LazyTensor]]:
    """A joined module's rows, under the names that its checkpoints give them."""
    joined = next((module for module in JOINED_MODULES if f".{module}." in name), None)
    if joined is None:
        yield name, tensor
        return
    factor, start = factor_of(name, megatron=True), 0
    sizes = {part: sum(map(fields.__getitem__, of)) for part, of in JOINED_MODULES[joined].items()}
    for part, size in sizes.items():
        # Each rank has its share of every part. An adapter's A serves them all.
        rows = range(start, start := start + size * tensor.shape[0] // sum(sizes.values()))
        own = tensor if factor and factor.side == "A" else tensor.take(0, rows)
        yield name.replace(joined, part), own


def _unlike(a: int, b: int, ranks: Sequence[tuple[Place, bytes]]) -> str:
    first, second = (
        {entry[1]: entry for entry in json.loads(zlib.decompress(ranks[rank][1]))[-1]}
        for rank in (a, b)
    )
    odd = sorted(name for name in first | second if first.get(name) != second.get(name))
    return (
        f"ranks {a} and {b} should hold copies of one model, but differ in "
        f"{', '.join(odd[:4]) or 'their layout'}. Build the same model on every rank."
    )
