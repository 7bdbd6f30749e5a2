"""Following a spec's links: Megatron tensors to HF tensors, and back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from unshard.arch import Link, Spec, UnshardError
from unshard.arch.megatron.settings import GLU_INTERLEAVING, ZERO_CENTERED
from unshard.converters.findings import Problems
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.computed import cast, shifted
from unshard.converters.tensors.coverage import rows_tile
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import (
    LazyTensor,
    overlay,
    rows,
    scattered,
    stack,
    with_rows,
    zeros,
)

K = TypeVar("K")
V = TypeVar("V")
Tensors = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class LinkTable:
    """A model's links, and the run's settings that change what its bytes mean."""

    spec: Spec
    links: Sequence[Link]
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._prove()
        for name in GLU_INTERLEAVING:
            if value := self.settings.get(name):
                raise UnshardError(
                    f"the run has {name}={value}, which interleaves gate and up rows. Save it "
                    "with Megatron-Bridge or Megatron-LM 0.21, which undo that, and convert that."
                )
        if self.reorders_rotary and not any(link.rotary for link in self.links):
            raise UnshardError(
                "the run has rotary_interleaved, which this architecture cannot express. "
                "Check the architecture."
            )

    @cached_property
    def by_megatron(self) -> dict[str, list[Link]]:
        return _grouped((link.megatron, link) for link in self.links)

    @cached_property
    def by_hf(self) -> dict[str, list[Link]]:
        return _grouped((link.hf, link) for link in self.links if link.hf and not link.repeats)

    @cached_property
    def roles(self) -> dict[str, Link]:
        return {link.role: link for link in self.links if link.role}

    @cached_property
    def reorders_rotary(self) -> bool:
        """One model rotates adjacent channels, and the other the two halves of a head."""
        run = self.settings.get("rotary_interleaved")
        return run is not None and bool(run) != self.spec.language.rotary_interleaved

    @cached_property
    def zero_centered(self) -> bool:
        """Whether Megatron stores scales minus one. Unless the run says, it does if HF does."""
        if (recorded := self.settings.get(ZERO_CENTERED)) is not None:
            return bool(recorded)
        return any(link.norm_offset for link in self.links)

    def _prove(self) -> None:
        """Every row on either side belongs to exactly one link."""
        for name, links in self.by_megatron.items():
            shape, taken = links[0].megatron_shape, tuple(r for link in links for r in link.take)
            alike = all(link.megatron_shape == shape for link in links)
            if not alike or (shape and not rows_tile(taken, shape[0])):
                raise UnshardError(f"the spec does not use each row of {name} once. Correct it.")
        for name, links in self.by_hf.items():
            if links[0].hf_shape and not _fill(links):
                raise UnshardError(f"the spec does not fill each row of {name} once. Correct it.")

    def shift(self, link: Link) -> int:
        """What to add to Megatron's stored values to get HF's."""
        return 0 if link.norm_offset is None else self.zero_centered - link.norm_offset

    def place(self, link: Link, part: LazyTensor) -> LazyTensor:
        """The link's own rows, at their place in the HF matrix."""
        if order := self._rotary_order(link):
            into_halves = not self.spec.language.rotary_interleaved
            part = rows(part, order) if into_halves else scattered(part, order, len(link.put))
        shape = _matrix_shape(link)
        if link.padded:
            return with_rows(part, shape[0])
        if link.put_columns:
            part = part.spread(1, link.put_columns, shape[1])
        return part.spread(0, link.put, shape[0])

    def _rotary_order(self, link: Link) -> list[range]:
        return (
            halves_order(len(link.put), *link.rotary)
            if link.rotary and self.reorders_rotary
            else []
        )

    def to_hf(self, tensors: Tensors, problems: Problems) -> dict[str, LazyTensor]:
        """The HF tensors whose Megatron tensors, which have the right shapes, are all there."""
        made = {}
        for name, links in self.by_hf.items():
            if all(link.megatron in tensors for link in links):
                try:
                    made[name] = self._made(links, tensors)
                except UnshardError as error:
                    problems.append(f"{name}: {error}")
        if embedding := next((made.get(k.hf) for k in self.links if k.role == "embedding"), None):
            narrowed = [name for name in made if self.by_hf[name][0].model_dtype]
            made |= {name: cast(name, made[name], embedding.dtype) for name in narrowed}
        return made

    def _made(self, links: list[Link], tensors: Tensors) -> LazyTensor:
        first = links[0]
        if not first.hf_shape:
            return tensors[first.megatron]
        placed = _grouped((k.slot, self.place(k, _taken(k, tensors[k.megatron]))) for k in links)
        parts = [overlay(placed[slot]) for slot in sorted(placed, key=lambda slot: slot or 0)]
        parts = [part.transposed() for part in parts] if first.transposed else parts
        return parts[0] if first.slot is None else stack(parts)

    def repeats(self, tensors: Tensors) -> list[Replica]:
        """The rows that Megatron should have kept equal to others."""
        found = []
        for link in self.links:
            if link.repeats and link.megatron in tensors:
                own = next(k for k in self.by_hf[link.hf] if k.put == link.put)
                kept, copy = (_taken(k, tensors[k.megatron]) for k in (own, link))
                found.append(Replica(link.megatron, kept, copy, statistic=True))
        return found

    def to_megatron(self, tensors: Tensors, dtype: DType) -> dict[str, LazyTensor]:
        """The Megatron tensors whose HF tensors, which have the right shapes, are all there.

        `dtype` is for those that HF lacks altogether.
        """
        stacks = {
            name: tensors[name].unstack()
            for name, links in self.by_hf.items()
            if links[0].slot is not None and name in tensors
        }

        def returned(link: Link, dtype: DType) -> LazyTensor:
            if link.filler is not None:
                shape = sum(map(len, link.take)), *link.megatron_shape[1:]
                part = shifted(link.megatron, zeros(shape, dtype), link.filler)
            elif not link.hf_shape:
                return tensors[link.hf]
            else:
                matrix = tensors[link.hf] if link.slot is None else stacks[link.hf][link.slot]
                part = self._unplaced(link, matrix.transposed() if link.transposed else matrix)
            return scattered(part, link.take, link.megatron_shape[0])

        made = {}
        for name, links in self.by_megatron.items():
            if all(link.hf in tensors for link in links if link.hf):
                own = next((tensors[link.hf].dtype for link in links if link.hf), dtype)
                whole = overlay([returned(link, own) for link in links])
                made[name] = shifted(name, whole, -self.shift(links[0]))
        return made

    def _unplaced(self, link: Link, matrix: LazyTensor) -> LazyTensor:
        part = matrix.take(0, link.put)
        if link.put_columns:
            part = part.take(1, link.put_columns)
        if order := self._rotary_order(link):
            from_halves = not self.spec.language.rotary_interleaved
            part = scattered(part, order, len(link.put)) if from_halves else rows(part, order)
        return scattered(part, link.columns, part.shape[1], axis=1) if link.columns else part


def halves_order(length: int, head: int, turned: int) -> list[range]:
    """Rows that pair adjacent channels, in the order that pairs the two halves of a head."""
    sides = (
        side
        for at in range(0, length, head)
        for side in (
            range(at, at + turned, 2),
            range(at + 1, at + turned, 2),
            range(at + turned, at + head),
        )
    )
    return list(filter(None, sides))


def _taken(link: Link, tensor: LazyTensor) -> LazyTensor:
    part = rows(tensor, link.take)
    return rows(part, link.columns, axis=1) if link.columns else part


def _fill(links: list[Link]) -> bool:
    first, slots = links[0], _grouped((link.slot, link) for link in links)
    wanted = [None] if first.slot is None else range(first.hf_shape[0])
    length, *rest = _matrix_shape(first)
    if first.padded:
        return len(links) == 1
    if first.put_columns:
        whole_rows = all(link.put == range(length) for link in links)
        return whole_rows and rows_tile(tuple(k.put_columns or range(0) for k in links), rest[0])
    fits = set(slots) == set(wanted) and all(
        _matrix_shape(link) == (length, *rest)
        and list(link.megatron_shape[1:]) == rest
        and sum(map(len, link.take)) == len(link.put)
        and (not link.columns or rows_tile(link.columns, rest[0]))
        for link in links
    )
    puts = (tuple(link.put for link in shared) for shared in slots.values())
    return fits and all(rows_tile(put, length) for put in puts)


def _matrix_shape(link: Link) -> tuple[int, ...]:
    shape = link.hf_shape if link.slot is None else link.hf_shape[1:]
    return shape[::-1] if link.transposed else shape


def _grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)
