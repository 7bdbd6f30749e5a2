"""The tensors that one producer stores for one model, as the family's spec describes them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from unshard.arch import Link, Part, Spec
from unshard.arch.language import linking
from unshard.arch.language.links import REPLICATED
from unshard.arch.megatron.modules import canonical, first_expert, without_expert
from unshard.arch.names.adapters import factor_of

_NUMBER = re.compile(r"\.\d+(?=\.)")


class Misfit(NamedTuple):
    """How badly a checkpoint's names fit a producer's form. Less is better."""

    unknown: int
    """The number of kinds of stored tensor that the form has no place for."""
    absent: int
    """The number of kinds of tensor in the form that the checkpoint lacks."""
    nested: int
    """The stored tensors that fit a whole part only as a module of the same name inside it."""


class InStack(NamedTuple):
    """A tensor's name in three parts: `decoder.layers`, 3 and `mlp.linear_fc1.weight`."""

    stack: str
    number: int | None
    """`None` if the name is a `torch_dist` key that holds all the layers."""
    rest: str


@dataclass(frozen=True)
class ProducerSpec:
    """A family in the form that some producers build, sized by one config."""

    spec: Spec
    """The family's spec with the producers' naming applied."""
    config: Mapping[str, Any]
    producers: tuple[str, ...] = ()

    @cached_property
    def sample(self) -> list[Link]:
        """The model's links, with the first expert of each layer standing for all."""
        return linking.sample(self.spec, self.config)

    @cached_property
    def links(self) -> dict[str, Link]:
        """The first link of each Megatron tensor in `sample`, by the tensor's name."""
        return {link.megatron: link for link in reversed(self.sample)}

    @cached_property
    def roles(self) -> dict[str, str]:
        """The Megatron names of the embedding and the head, by role."""
        return {link.role: name for name, link in self.links.items() if link.role}

    @cached_property
    def whole_parts(self) -> list[Part]:
        """The towers that have no spec. A part comes before any part that encloses it."""
        parts = linking.whole_parts(self.spec, self.config)
        return sorted(parts, key=lambda part: -len(part.megatron))

    @cached_property
    def stacks(self) -> dict[str, int]:
        """The number of layers in each stack, such as `decoder.layers`."""
        counts: dict[str, int] = {}
        for link in self.sample:
            if layer := link.layer:
                counts[layer.stack] = max(counts.get(layer.stack, 0), layer.number + 1)
        return counts

    @cached_property
    def experts(self) -> int:
        """The number of routed experts in a layer; 0 for a dense model."""
        routed = any(link.expert is not None for link in self.sample)
        return self.spec.scope(self.config).size("num_experts") if routed else 0

    def link(self, name: str) -> Link | None:
        """Return a link that tells the shape and the cut of the Megatron tensor `name`.

        For a tensor in a tower that has no spec, the link says only that the tensor is not cut.
        """
        if link := self.links.get(first_expert(name)):
            return link
        return Link.whole(name, name, (), cut=REPLICATED) if self.part_of(name) else None

    def weight_link(self, name: str) -> Link | None:
        """Return the link of a weight, or for a LoRA factor the link of the weight it adapts."""
        return self.link(_adapted_weight(name))

    def part_of(self, name: str) -> Part | None:
        """Return the tower with no spec that the tensor `name` is in, if there is one."""
        parts = (part for part in self.whole_parts if f"{name}.".startswith(f"{part.megatron}."))
        return next(parts, None)

    def in_stack(self, name: str) -> InStack | None:
        """Split the name of a layer's tensor. Return `None` for a tensor outside the layers."""
        for stack in self.stacks:
            if name.startswith(f"{stack}."):
                inside = name.removeprefix(f"{stack}.")
                first, _, rest = inside.partition(".")
                if first.isascii() and first.isdigit() and len(first) < 7:
                    return InStack(stack, int(first), rest)
                return InStack(stack, None, inside)
        return None

    def misfit(self, kinds: Collection[str], keyed: bool) -> Misfit:
        """Compare the stored tensors' `kinds` with this form's.

        `keyed` says that the format gives each section of a fused tensor a key of its own.
        """
        # A tied model stores no head.
        needed = (link for link in self.sample if link.role != "lm_head")
        spellings = {frozenset(_stored_kinds(link, keyed)) for link in needed}
        layers = {link.layer for link in self.sample if link.layer}
        for module, key in {pair for layer in layers for pair in layer.keys}:
            kinds = {canonical(kind.replace(f".{key}.", f".{module}.")) for kind in kinds}
        known = set(self.roles.values()).union(*spellings)
        stored_parts = {part.name for kind in kinds if (part := self.part_of(kind))}
        absent_parts = len(self.whole_parts) - len(stored_parts)
        return Misfit(
            unknown=sum(kind not in known and not self.part_of(kind) for kind in kinds),
            absent=sum(spelling.isdisjoint(kinds) for spelling in spellings) + absent_parts,
            nested=sum(_repeats_module(kind, self.part_of(kind)) for kind in kinds),
        )

    def agrees_with(self, other: "ProducerSpec", kinds: Collection[str]) -> bool:
        """Return whether both forms give the same meaning to the stored tensors that both name."""
        ours, theirs = self._meanings, other._meanings
        shared = (name for name in ours.keys() & theirs.keys() if kind_of(name) in kinds)
        return all(ours[name] == theirs[name] for name in shared)

    @cached_property
    def _meanings(self) -> dict[str, list[Link]]:
        found: dict[str, list[Link]] = {}
        for link in self.sample:
            found.setdefault(link.megatron, []).append(link._replace(layer=None))
        return found


def _repeats_module(kind: str, part: Part | None) -> bool:
    """Return whether a name is like `visual.visual.blocks`, for a part that is at `visual`."""
    module = part.megatron.rpartition(".")[2] if part else ""
    return part is not None and kind.startswith(f"{part.megatron}.{module}.")


def kind_of(name: str) -> str:
    """Return a tensor's name without its layer and expert numbers.

    A LoRA factor is of the same kind as the weight that it adapts.
    """
    return _NUMBER.sub("", without_expert(_adapted_weight(name)))


def _adapted_weight(name: str) -> str:
    factor = factor_of(name, megatron=True)
    return f"{factor.module}.weight" if factor else name


def _stored_kinds(link: Link, keyed: bool) -> Iterator[str]:
    """Yield the kinds of name under which a tensor, or a section of the tensor, may be stored."""
    kind, cut = kind_of(link.megatron), link.cut
    if not (keyed and cut and cut.keys and not cut.whole_too):
        yield kind
    if cut:
        yield from (kind + suffix for suffix in cut.keys)
