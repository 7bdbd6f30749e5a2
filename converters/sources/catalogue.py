"""What a source holds, with no tensor data: the one thing that all formats hand to the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from unshard.arch import Scope, Spec, UnshardError
from unshard.arch.language import linking
from unshard.arch.megatron.modules import first_expert
from unshard.converters.configs.hf_config import language_config
from unshard.converters.findings import Problems
from unshard.converters.tensors.lazy import LazyTensor, Shape

MOST_TENSORS = 2_000_000


class Replica(NamedTuple):
    """A second copy of (a shard of) the tensor `name`, which should equal the one in use."""

    name: str
    kept: LazyTensor
    copy: LazyTensor
    inferred: bool = False
    """Only the shapes say that this is a copy and not another shard, so the bytes must agree."""
    statistic: bool = False
    """Each rank keeps its own, so they may be far apart in a healthy run."""


@dataclass(frozen=True, kw_only=True)
class ModelChunk:
    """What one Megatron rank holds of one virtual stage, with its own layer and expert numbers."""

    tensors: dict[str, LazyTensor]
    tp: int = 0
    pp: int = 0
    vpp: int = 0
    ep: int = 0
    etp: int | None = None
    """Files are named by TP rank, so only a live model knows this."""

    @property
    def stage(self) -> tuple[int, int]:
        return self.vpp, self.pp


@dataclass(kw_only=True)
class Catalogue:
    """Tensors under HF's names, or megatron-core's with global layer and expert numbers."""

    naming: Literal["megatron", "hf"]
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    layout: dict[str, int] = field(default_factory=dict)
    """The parallel sizes that it was saved with, as far as they show."""
    replicas: list[Replica] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    """Damage that stops a conversion but not the listing."""
    others: list[str] = field(default_factory=list)
    """Stored tensors that are neither the model's nor an optimizer's."""
    notes: list[str] = field(default_factory=list)
    chunks: list[ModelChunk] = field(default_factory=list)
    """In place of `tensors`, where only a spec can say how the ranks' shards join."""
    adapters: "Catalogue | None" = None
    """Adapters that were saved beside it, in another format."""
    pp_may_be_ep: bool = False
    """The files' names do not say which of the two axes the chunks' `pp` counts."""
    keyed: bool = False
    """Its names are `torch_dist`'s keys, which hold the sections of a tensor apart."""
    frozen: set[str] = field(default_factory=set)
    """Tensors that the save names, but left out because they were not trained."""
    only_trained: bool = False
    """It is proven to hold all that the run trained, and may have left out the rest."""
    excludes_frozen: bool = False
    """The trainer was told to leave out whatever was frozen."""
    doubt: str = ""
    """Why whatever it lacks may be in a lost file, and so must not come from a base."""
    in_rank_order: bool = False
    """TP ranks' rows follow each other, even in a tensor that each holds several sections of."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's own settings. This field and those after it are not for a format to fill."""
    producer: str | None = None
    """The library that built the Megatron model, if the run's files say."""
    exported: bool = False
    """Whether a library wrote the tensors for others to load, and did not just dump its memory."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` that the tensors came with."""
    dequantised: list[str] = field(default_factory=list)
    """A sentence that says how quantised tensors were decoded, if any were."""

    def add(self, name: str, tensor: LazyTensor) -> None:
        if len(self.tensors) >= MOST_TENSORS:
            raise UnshardError(f"the checkpoint holds over {MOST_TENSORS:,} tensors, the limit.")
        kept = self.tensors.setdefault(name, tensor)
        if kept is not tensor and kept != tensor:
            self.replicas.append(Replica(name, kept, tensor, inferred=True))

    @property
    def names(self) -> set[str]:
        return set(self.tensors).union(*(chunk.tensors for chunk in self.chunks))


class Hints:
    """What the config implies, for formats that do not record how tensors were cut."""

    def __init__(self, spec: Spec | None, config: Mapping[str, Any]) -> None:
        self._spec, self.config, self.has_spec = spec, config, spec is not None

    @cached_property
    def scope(self) -> Scope:
        return self._spec.scope(self.config) if self._spec else Scope(self.config, {})

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        links = linking.sample(self._spec, self.config) if self._spec else []
        return {link.megatron: link.megatron_shape for link in links}

    def shape(self, name: str) -> Shape:
        """The whole shape of a Megatron tensor; empty if the spec has no such tensor."""
        return self._shapes.get(first_expert(name), ())

    def size(self, field: str) -> int:
        """A size that the language model's config states; 0 if it does not."""
        levels = language_config(self.config, self._spec), self.config
        found = (level.get(field) for level in levels)
        return next((size for size in found if type(size) is int), 0)
