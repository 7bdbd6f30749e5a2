"""Following a spec's links: Megatron tensors to HF tensors, and back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from unshard.arch import Link, UnshardError
from unshard.converters.coverage import rows_tile
from unshard.converters.problems import Problems
from unshard.converters.tensors import LazyTensor, overlay, rows, scattered, stack

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Routes:
    """A model's links, and the run's settings that change what its bytes mean."""

    links: Sequence[Link]
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._prove()
        for name, value in self.settings.items():
            if name.endswith("glu_interleave_size") and value:
                raise UnshardError(
                    f"the run has {name}={value}, which interleaves gate and up rows in an order "
                    "that depends on who saved them. Save the model without that setting."
                )
        if self._interleaved and not any(link.rotary for link in self.links):
            raise UnshardError(
                "the run has rotary_interleaved, which this architecture cannot express. "
                "Check the architecture."
            )

    @cached_property
    def by_megatron(self) -> dict[str, list[Link]]:
        return _grouped((link.megatron, link) for link in self.links)

    @cached_property
    def by_hf(self) -> dict[str, list[Link]]:
        return _grouped((link.hf, link) for link in self.links)

    @cached_property
    def roles(self) -> dict[str, Link]:
        return {link.role: link for link in self.links if link.role}

    @property
    def _interleaved(self) -> bool:
        return bool(self.settings.get("rotary_interleaved"))

    def _prove(self) -> None:
        """Every row on either side belongs to exactly one link."""
        for name, links in self.by_megatron.items():
            shape, taken = links[0].megatron_shape, tuple(r for link in links for r in link.take)
            if any(link.megatron_shape != shape for link in links) or not rows_tile(
                taken, shape[0]
            ):
                raise UnshardError(f"the spec does not use each row of {name} once. Correct it.")
        for name, links in self.by_hf.items():
            first, slots = links[0], _grouped((link.slot, link) for link in links)
            wanted = [None] if first.slot is None else range(first.hf_shape[0])
            length, *rest = _matrix_shape(first)
            fits = set(slots) == set(wanted) and all(
                _matrix_shape(link) == (length, *rest)
                and list(link.megatron_shape[1:]) == rest
                and sum(map(len, link.take)) == len(link.put)
                for link in links
            )
            puts = (tuple(link.put for link in shared) for shared in slots.values())
            if not fits or not all(rows_tile(put, length) for put in puts):
                raise UnshardError(f"the spec does not fill each row of {name} once. Correct it.")

    def shift(self, link: Link) -> int:
        """What to add to Megatron's stored values to get HF's."""
        centred = self.settings.get("layernorm_zero_centered_gamma")
        if link.norm_offset is None or centred is None:
            return 0
        return bool(centred) - link.norm_offset

    def place(self, link: Link, part: LazyTensor) -> LazyTensor:
        """The link's own rows, at their place in the HF matrix."""
        if order := self._rotary_order(link):
            part = rows(part, order)
        return part.spread(0, link.put, _matrix_shape(link)[0])

    def _rotary_order(self, link: Link) -> list[range]:
        """Megatron may pair adjacent channels, where HF pairs the two halves of a head."""
        if not (link.rotary and self._interleaved):
            return []
        size, turned = link.rotary
        return [
            side
            for at in range(0, len(link.put), size)
            for side in (
                range(at, at + turned, 2),
                range(at + 1, at + turned, 2),
                range(at + turned, at + size),
            )
            if side
        ]

    def forward(
        self, tensors: Mapping[str, LazyTensor], problems: Problems
    ) -> dict[str, LazyTensor]:
        """The HF tensors whose Megatron tensors, which have the right shapes, are all there."""
        made = {}
        for name, links in self.by_hf.items():
            if all(link.megatron in tensors for link in links):
                placed = _grouped(
                    (link.slot, self.place(link, rows(tensors[link.megatron], link.take)))
                    for link in links
                )
                try:
                    parts = [overlay(placed[slot]) for slot in sorted(placed, key=lambda s: s or 0)]
                    parts = [part.transposed() for part in parts] if links[0].transposed else parts
                    made[name] = parts[0] if links[0].slot is None else stack(parts)
                except UnshardError as error:
                    problems.append(f"{name}: {error}")
        return made

    def backward(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """The Megatron tensors whose HF tensors, which have the right shapes, are all there."""
        stacks = {
            name: tensors[name].unstack()
            for name, links in self.by_hf.items()
            if links[0].slot is not None and name in tensors
        }

        def returned(link: Link) -> LazyTensor:
            matrix = tensors[link.hf] if link.slot is None else stacks[link.hf][link.slot]
            part = (matrix.transposed() if link.transposed else matrix).take(0, link.put)
            if order := self._rotary_order(link):
                part = scattered(part, order, len(link.put))
            return scattered(part, link.take, link.megatron_shape[0])

        return {
            name: overlay([returned(link) for link in links])
            for name, links in self.by_megatron.items()
            if all(link.hf in tensors for link in links)
        }


def _matrix_shape(link: Link) -> tuple[int, ...]:
    shape = link.hf_shape if link.slot is None else link.hf_shape[1:]
    return shape[::-1] if link.transposed else shape


def _grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)
