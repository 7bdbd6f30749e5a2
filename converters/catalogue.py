"""What a source holds, with no tensor data: the one thing that all formats hand to the planner."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from unshard.arch import Link, Scope, Spec, UnshardError
from unshard.converters.problems import Problems
from unshard.converters.tensors import LazyTensor, Shape

MOST_TENSORS = 2_000_000
_PLACE = re.compile(r"^\w+\.layers\.\d+\.(transformer_layer\.)?|(?<=experts\.)\d+\.")


class Replica(NamedTuple):
    """A second copy of (a shard of) the tensor `name`, which should equal the one in use."""

    name: str
    kept: LazyTensor
    copy: LazyTensor
    inferred: bool = False
    """Only the shapes say that this is a copy and not another shard, so the bytes must agree."""


@dataclass(kw_only=True)
class Catalogue:
    """Whole tensors, under HF's names or megatron-core's with global layer and expert numbers."""

    naming: Literal["megatron", "hf"]
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    layout: dict[str, int] = field(default_factory=dict)
    """The parallel sizes that it was saved with, as far as they show."""
    replicas: list[Replica] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    """Damage that stops a conversion but not the listing."""
    others: list[str] = field(default_factory=list)
    """Stored tensors that are neither the model's nor an optimizer's."""

    def add(self, name: str, tensor: LazyTensor) -> None:
        if len(self.tensors) >= MOST_TENSORS:
            raise UnshardError(f"the checkpoint holds over {MOST_TENSORS:,} tensors, the limit.")
        kept = self.tensors.setdefault(name, tensor)
        if kept is not tensor and kept != tensor:
            self.replicas.append(Replica(name, kept, tensor, inferred=True))


class Hints:
    """What the config implies, for formats that do not record how their tensors were cut."""

    def __init__(self, spec: Spec | None, config: Mapping[str, Any]) -> None:
        self._spec, self._config = spec, config
        self.scope = spec.scope(config) if spec else Scope(config, {})

    @cached_property
    def _links(self) -> dict[str, Link]:
        links = self._spec.links(self._config) if self._spec else []
        return {_kind(link.megatron): link for link in links if not link.expert}

    def shape(self, name: str) -> Shape:
        """The whole shape of a Megatron tensor; empty if the spec has no such tensor."""
        link = self._links.get(_kind(name))
        return link.megatron_shape if link else ()

    def is_gated(self, name: str) -> bool:
        link = self._links.get(_kind(name))
        return link is not None and link.part in ("gate", "up")

    @cached_property
    def experts(self) -> int:
        routed = any(link.expert is not None for link in self._links.values())
        return self.scope.size("num_experts") if routed else 0


def _kind(name: str) -> str:
    """A name without its layer and expert, which do not change how it is cut."""
    return _PLACE.sub("", name)
