"""One rank's share of a model, and the description of it that the other ranks get."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

import torch

from unshard.converters.live.fp8_blocks import Blocks
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_tensors import (
    check_kind,
    check_usable,
    is_offloaded,
    is_quantised,
)
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Held, Store

Place = tuple[int, ...]
"""A rank's index on each axis of the job."""
Share = tuple[Place, bytes]
"""A rank's place and its description."""


class Entry(NamedTuple):
    """What the other ranks learn about a parameter or a buffer."""

    name: str
    number: int
    """The tensor's place in `Local.tensors`. Tied parameters have the same number."""
    shape: Sequence[int]
    """The shape of a Megatron rank's shard, or of the whole of a DTensor."""
    strides: Sequence[int]
    dtype: str
    alpha: float | None = None
    """The alpha of an adapter, on the entry of its A."""
    stage: int = 0
    """The virtual pipeline stage that holds it."""
    blocks: Sequence[Any] = ()
    """For a parameter in FP8 blocks, the fields of its `Blocks`."""
    mesh: int | None = None
    """For a DTensor, where its mesh's coordinates begin in the rank's `Place`."""
    cuts: Sequence[Sequence[int]] = ()
    """For a DTensor, the fields of a `MeshCut` for each mesh axis that shards it."""


def describe(entries: Sequence[Entry], **facts: Any) -> bytes:
    """Return a rank's description. Ranks that hold the same kinds of shard give the same bytes."""
    return zlib.compress(json.dumps([entries, facts]).encode(), 1)


def read_description(description: bytes) -> tuple[list[Entry], dict[str, Any]]:
    """Return what was given to `describe`."""
    entries, facts = json.loads(zlib.decompress(description))
    return [Entry(*entry) for entry in entries], facts


@dataclass(kw_only=True)
class Local:
    """This rank's share of the model. It lives for one call, so that plans hold no tensors."""

    chunks: list[Any]
    is_megatron: bool
    place: Place = ()
    fields: dict[str, Any] = field(default_factory=dict)
    """The model's own settings: Megatron's, or those of its transformers config."""
    adapter_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the config of the active PEFT adapter, if the model has one."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the other ranks learn besides the entries."""
    entries: list[Entry] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    unneeded: set[int] = field(default_factory=set)
    """The numbers of the tensors that this call does not read, and that may stay offloaded."""
    _numbers: dict[int, tuple[Any, int]] = field(default_factory=dict)
    _plain: dict[int, torch.Tensor] = field(default_factory=dict)

    def number(self, name: str, owner: Any, values: torch.Tensor, needed: bool) -> int:
        """Return the number of a parameter's values, which are added if the parameter is new."""
        if id(owner) not in self._numbers:
            self._numbers[id(owner)] = owner, len(self.tensors)
            if needed:
                check_kind(name, values)
            else:
                self.unneeded.add(len(self.tensors))
            self.tensors.append(values if is_quantised(values) else values.detach())
            self.names.append(name)
        return self._numbers[id(owner)][1]

    def add_part(self, name: str, part: torch.Tensor) -> int:
        """Add the codes or the scales of a parameter, and return their number."""
        return self.number(name, part, part, needed=False)

    def __getitem__(self, number: int) -> torch.Tensor:
        """Return a tensor's plain values. Only the last that had to be dequantised is kept."""
        tensor = self.tensors[number]
        if not is_quantised(tensor):
            return tensor
        if number not in self._plain:
            self._plain.clear()
            with torch.no_grad():
                self._plain[number] = tensor.dequantize().to(tensor.dtype).contiguous()
        return self._plain[number]

    @cached_property
    def description(self) -> bytes:
        return describe(self.entries, **self.facts)

    @cached_property
    def device(self) -> torch.device | None:
        """The accelerator, if any part of the model is on one, or else the host."""
        devices = {tensor.device for tensor in self.tensors if not tensor.is_meta}
        return min(devices, key=lambda device: (device.type == "cpu", str(device)), default=None)

    @property
    def is_present(self) -> bool:
        """Whether every tensor that this call needs has its memory."""
        return not any(is_offloaded(tensor) for _, tensor in self._needed())

    def require_present(self, writing: bool) -> None:
        """Refuse unless every tensor that this call needs can be read, or written."""
        for name, tensor in self._needed():
            check_usable(name, tensor, writing)

    def _needed(self) -> list[tuple[str, torch.Tensor]]:
        named = enumerate(zip(self.names, self.tensors))
        return [pair for number, pair in named if number not in self.unneeded]


def gather_shares(group: TorchGroup, local: Local) -> list[Share]:
    """Return every rank's place and description. Each distinct description travels only once."""
    digest = int.from_bytes(sha256(local.description).digest()[:7], "little")
    padding = [0] * (group.bounds(len(local.place))[1] - len(local.place))
    rows, found = group.table([digest, *local.place, *padding]), {}
    for rank, (digest, *_) in enumerate(rows):
        if digest not in found:
            found[digest] = group.first(local.description, rank)
    return [(tuple(place), found[digest]) for digest, *place in rows]


@dataclass(kw_only=True)
class Survey:
    """The whole model, as all the ranks' descriptions show it."""

    catalogue: Catalogue
    shares: Sequence[Share]
    groups: list[tuple[int, ...]] = field(default_factory=list)
    """The ranks of each replica group."""
    copied: dict[Held, str] = field(default_factory=dict)
    """The name of each tensor whose replica group has several ranks."""
    trainable: set[Store] = field(default_factory=set)
    """The parameters that are trained, and that no trainer keeps equal to any other."""
    alphas: dict[Store, float] = field(default_factory=dict)
    fp8_blocks: dict[Store, Blocks] = field(default_factory=dict)

    def store(self, group: int, entry: Entry) -> Held:
        """Return the store of an entry in a replica group, and remember the facts about it."""
        store = Held(group, entry.number)
        if len(self.groups[group]) > 1:
            self.copied.setdefault(store, entry.name)
        if entry.alpha is not None:
            self.alphas[store] = entry.alpha
        if entry.blocks:
            self.fp8_blocks[store] = Blocks(*entry.blocks)
        return store
