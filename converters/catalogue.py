"""What a source holds, with no tensor data: the one thing that all formats hand to the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from unshard.arch import Scope, Spec, UnshardError
from unshard.converters.problems import Problems
from unshard.converters.tensors import LazyTensor, Shape

MOST_TENSORS = 2_000_000


class Replica(NamedTuple):
    """A second copy of (a shard of) the tensor `name`, which should equal the one in use."""

    name: str
    kept: LazyTensor
    copy: LazyTensor
    inferred: bool = False
    """Only the shapes say that this is a copy and not another shard, so the bytes must agree."""


@dataclass(kw_only=True)
class Catalogue:
    """Whole tensors by name: HF's names, or megatron-core's with global layer and expert numbers."""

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


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the config implies, for formats that do not record how their tensors were cut."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Whole shapes, by Megatron name."""
    gated: frozenset[str] = frozenset()
    """The tensors that hold gate rows and up rows."""
    experts: int = 0
    scope: Scope = field(default_factory=lambda: Scope({}, {}))

    @classmethod
    def of(cls, spec: Spec | None, config: Mapping[str, Any]) -> "Hints":
        if spec is None:
            return cls(scope=Scope(config, {}))
        links = spec.links(config)
        return cls(
            shapes={link.megatron: link.megatron_shape for link in links},
            gated=frozenset(link.megatron for link in links if link.part == "gate"),
            experts=max((link.expert + 1 for link in links if link.expert is not None), default=0),
            scope=spec.scope(config),
        )
