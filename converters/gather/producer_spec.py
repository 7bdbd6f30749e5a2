"""What a spec says of the tensors that one producer stores."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.arch import Link, Part, Spec
from unshard.arch.language import linking
from unshard.arch.language.links import REPLICATED
from unshard.arch.megatron.modules import canonical, first_expert, without_expert
from unshard.arch.names.adapters import factor_of

_NUMBER = re.compile(r"\.\d+(?=\.)")


@dataclass(frozen=True)
class ProducerSpec:
    spec: Spec
    """With the producer's naming applied."""
    config: Mapping[str, Any]
    producers: tuple[str, ...] = ()

    @cached_property
    def sample(self) -> list[Link]:
        return linking.sample(self.spec, self.config)

    @cached_property
    def links(self) -> dict[str, Link]:
        """One link for each Megatron tensor, but for the experts after the first."""
        return {link.megatron: link for link in reversed(self.sample)}

    @cached_property
    def roles(self) -> dict[str, str]:
        return {link.role: name for name, link in self.links.items() if link.role}

    @cached_property
    def whole_parts(self) -> list[Part]:
        parts = linking.whole_parts(self.spec, self.config)
        return sorted(parts, key=lambda part: -len(part.megatron))

    @cached_property
    def stacks(self) -> dict[str, int]:
        """The number of layers in each."""
        found: dict[str, int] = {}
        for layer in filter(None, (link.layer for link in self.sample)):
            found[layer.stack] = max(found.get(layer.stack, 0), layer.number + 1)
        return found

    @cached_property
    def experts(self) -> int:
        routed = any(link.expert is not None for link in self.sample)
        return self.spec.scope(self.config).size("num_experts") if routed else 0

    def link(self, name: str) -> Link | None:
        """For a tensor in a part with no spec, one that says no more than that it is not cut."""
        if link := self.links.get(first_expert(name)):
            return link
        return Link.whole(name, name, (), cut=REPLICATED) if self.part_of(name) else None

    def part_of(self, name: str) -> Part | None:
        parts = (p for p in self.whole_parts if f"{name}.".startswith(f"{p.megatron}."))
        return next(parts, None)

    def in_stack(self, name: str) -> tuple[str, int | None, str] | None:
        """A layer's tensor as its stack, its layer's number if the name has one, and the rest."""
        for stack in self.stacks:
            if name.startswith(stack) and name[len(stack) :].startswith("."):
                first, _, rest = name[len(stack) + 1 :].partition(".")
                if first.isascii() and first.isdigit() and len(first) < 7:
                    return stack, int(first), rest
                return stack, None, name[len(stack) + 1 :]
        return None

    def misfit(self, kinds: Collection[str], keyed: bool) -> tuple[int, int]:
        """How many kinds of stored tensor have no place here, and how many of ours are absent."""
        forms = {frozenset(_forms(link, keyed)) for link in self.sample if link.role != "lm_head"}
        layers = {link.layer for link in self.sample if link.layer}
        for module, key in {pair for layer in layers for pair in layer.keys}:
            kinds = {canonical(kind.replace(f".{key}.", f".{module}.")) for kind in kinds}
        known = set(self.roles.values()).union(*forms)
        unknown = sum(kind not in known and not self.part_of(kind) for kind in kinds)
        held = {part.name for kind in kinds if (part := self.part_of(kind))}
        absent = sum(form.isdisjoint(kinds) for form in forms)
        return unknown, absent + len(self.whole_parts) - len(held)

    def agrees_with(self, other: "ProducerSpec", kinds: Collection[str]) -> bool:
        """Whether both give the same meaning to the stored tensors that both have a name for."""
        ours, theirs = self._meanings, other._meanings
        return all(ours[n] == theirs[n] for n in ours.keys() & theirs.keys() if kind_of(n) in kinds)

    @cached_property
    def _meanings(self) -> dict[str, list[Link]]:
        found: dict[str, list[Link]] = {}
        for link in self.sample:
            found.setdefault(link.megatron, []).append(link._replace(layer=None))
        return found


def kind_of(name: str) -> str:
    """A name without its numbers. An adapter counts as the weight that it adapts."""
    if factor := factor_of(name, megatron=True):
        name = f"{factor.module}.weight"
    return _NUMBER.sub("", without_expert(name))


def _forms(link: Link, keyed: bool) -> Iterator[str]:
    """The kinds of name under which a tensor, or a section of it, may be stored."""
    kind, cut = kind_of(link.megatron), link.cut
    if not (keyed and cut and cut.keys and not cut.whole_too):
        yield kind
    yield from (kind + suffix for suffix in (cut.keys if cut else ()))
