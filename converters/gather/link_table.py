"""Follow a spec's links from Megatron's tensors to Hugging Face's, and back.

A link says that the rows `take` of a Megatron tensor are the rows `put` of an HF tensor. With four
query heads and two KV heads, three links describe the fused QKV matrix:

    Megatron  [q0 q1 k0 v0 q2 q3 k1 v1]
    link 1     ^^ ^^       ^^ ^^         ->  q_proj [q0 q1 q2 q3]
    link 2           ^^          ^^      ->  k_proj [k0 k1]
    link 3              ^^          ^^   ->  v_proj [v0 v1]
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from unshard.arch import Link, Spec, UnshardError
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.converters.findings import Problems
from unshard.converters.sources.catalogue import Replica
from unshard.converters.tensors.computed import cast, shifted
from unshard.converters.tensors.coverage import rows_tile
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import (
    LazyTensor,
    Shape,
    Tensors,
    overlay,
    rows,
    scattered,
    stack,
    with_rows,
    zeros,
)

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class LinkTable:
    """All the links of one model. Making the table proves that they use every row exactly once."""

    spec: Spec
    links: Sequence[Link]
    settings: Mapping[str, Any]
    """The run's settings, some of which change what the stored values mean."""

    def __post_init__(self) -> None:
        for name, links in self.by_megatron.items():
            if not _use_each_row_once(links):
                raise UnshardError(f"the spec does not use each row of {name} once. Correct it.")
        for name, links in self.by_hf.items():
            if not _fill_each_row_once(links):
                raise UnshardError(f"the spec does not fill each row of {name} once. Correct it.")
        if self.reorders_rotary and not any(link.rotary for link in self.links):
            raise UnshardError(
                "the run has rotary_interleaved, which this architecture cannot express. "
                "Check the architecture."
            )

    @cached_property
    def by_megatron(self) -> dict[str, list[Link]]:
        """The links that take rows from each Megatron tensor."""
        return _grouped((link.megatron, link) for link in self.links)

    @cached_property
    def by_hf(self) -> dict[str, list[Link]]:
        """The links that fill each HF tensor."""
        return _grouped((link.hf, link) for link in self.links if link.hf and not link.repeats)

    @cached_property
    def roles(self) -> dict[str, Link]:
        """The links of the embedding and the head, by role."""
        return {link.role: link for link in self.links if link.role}

    @cached_property
    def reorders_rotary(self) -> bool:
        """Whether one side rotates adjacent channels, and the other the two halves of a head."""
        recorded = self.settings.get("rotary_interleaved")
        return recorded is not None and bool(recorded) != self.spec.language.rotary_interleaved

    @cached_property
    def zero_centered(self) -> bool:
        """Whether Megatron stores norm scales minus one. By default it does if HF does."""
        if (recorded := self.settings.get(ZERO_CENTERED)) is not None:
            return bool(recorded)
        return any(link.norm_offset for link in self.links)

    def shift(self, link: Link) -> int:
        """Return what to add to Megatron's stored values to get HF's: 1, 0 or -1."""
        return 0 if link.norm_offset is None else int(self.zero_centered) - link.norm_offset

    def to_hf(self, tensors: Tensors, problems: Problems) -> Tensors:
        """Return each HF tensor whose Megatron tensors are all there, with the right shapes."""
        made = {}
        for name, links in self.by_hf.items():
            if all(link.megatron in tensors for link in links):
                try:
                    made[name] = self._hf_tensor(links, tensors)
                except UnshardError as error:
                    problems.append(f"{name}: {error}")
        # Megatron holds some tensors in fp32 that HF stores in the model's own type.
        if "embedding" in self.roles and (embedding := made.get(self.roles["embedding"].hf)):
            narrowed = [name for name in made if self.by_hf[name][0].model_dtype]
            made |= {name: cast(name, made[name], embedding.dtype) for name in narrowed}
        return made

    def _hf_tensor(self, links: list[Link], tensors: Tensors) -> LazyTensor:
        """Build one HF tensor from its links: a matrix, or a stack with a matrix in each slot."""
        first = links[0]
        if not first.hf_shape:
            return tensors[first.megatron]
        placed = _grouped(
            (link.slot or 0, self.place(link, _taken(link, tensors[link.megatron])))
            for link in links
        )
        matrices = [overlay(placed[slot]) for slot in sorted(placed)]
        if first.transposed:
            matrices = [matrix.transposed() for matrix in matrices]
        return matrices[0] if first.slot is None else stack(matrices)

    def place(self, link: Link, part: LazyTensor) -> LazyTensor:
        """Return the link's rows at their place in an otherwise unfilled HF matrix."""
        if order := self._rotary_order(link):
            hf_has_halves = not self.spec.language.rotary_interleaved
            part = rows(part, order) if hf_has_halves else scattered(part, order, len(link.put))
        shape = _matrix_shape(link)
        if link.padded:
            return with_rows(part, shape[0])
        if link.put_columns:
            part = part.spread(1, link.put_columns, shape[1])
        return part.spread(0, link.put, shape[0])

    def repeats(self, tensors: Tensors) -> list[Replica]:
        """Return the rows that HF stores once, and that Megatron should have kept equal."""
        found = []
        for link in self.links:
            if link.repeats and link.megatron in tensors:
                original = next(other for other in self.by_hf[link.hf] if other.put == link.put)
                kept, copy = (_taken(each, tensors[each.megatron]) for each in (original, link))
                name = f"the repeated rows in {link.megatron}"
                found.append(Replica(name, kept, copy, statistic=not link.trained_apart))
        return found

    def to_megatron(self, tensors: Tensors, dtype: DType) -> Tensors:
        """Return each Megatron tensor whose HF tensors are all there. Their shapes must be right.

        `dtype` is the type of the tensors that HF lacks altogether.
        """
        stacks = {
            name: tensors[name].unstack()
            for name, links in self.by_hf.items()
            if links[0].slot is not None and name in tensors
        }

        def rows_of(link: Link, dtype: DType) -> LazyTensor:
            """Return the link's rows at their place in an otherwise unfilled Megatron tensor."""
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
            sources = [link.hf for link in links if link.hf]
            if all(map(tensors.__contains__, sources)):
                own_dtype = tensors[sources[0]].dtype if sources else dtype
                whole = overlay([rows_of(link, own_dtype) for link in links])
                made[name] = shifted(name, whole, -self.shift(links[0]))
        return made

    def _unplaced(self, link: Link, matrix: LazyTensor) -> LazyTensor:
        """Return the link's rows of an HF matrix, in Megatron's order. This undoes `place`."""
        part = matrix.take(0, link.put)
        if link.put_columns:
            part = part.take(1, link.put_columns)
        if order := self._rotary_order(link):
            hf_has_halves = not self.spec.language.rotary_interleaved
            part = scattered(part, order, len(link.put)) if hf_has_halves else rows(part, order)
        return scattered(part, link.columns, part.shape[1], axis=1) if link.columns else part

    def _rotary_order(self, link: Link) -> list[range]:
        if link.rotary and self.reorders_rotary:
            return halves_order(len(link.put), *link.rotary)
        return []


def halves_order(length: int, head: int, rotated: int) -> list[range]:
    """Return the order that turns pairs of adjacent rotary channels into the two halves of a head.

    With `head=6` and `rotated=4`, the rows [0 1 2 3 4 5] of each head become [0 2 1 3 4 5].
    """
    order: list[range] = []
    for start in range(0, length, head):
        end = start + rotated
        order += range(start, end, 2), range(start + 1, end, 2), range(end, start + head)
    return [side for side in order if side]


def _taken(link: Link, tensor: LazyTensor) -> LazyTensor:
    """Return the link's rows of a Megatron tensor, with the columns in HF's order."""
    part = rows(tensor, link.take)
    return rows(part, link.columns, axis=1) if link.columns else part


def _use_each_row_once(links: list[Link]) -> bool:
    shape, taken = links[0].megatron_shape, list[range]()
    for link in links:
        if link.megatron_shape != shape:
            return False
        taken += link.take
    return not shape or rows_tile(tuple(taken), shape[0])


def _fill_each_row_once(links: list[Link]) -> bool:
    first = links[0]
    if not first.hf_shape:
        return True
    shape = _matrix_shape(first)
    if first.padded:
        return len(links) == 1
    if len(links) == 1 and first.slot is None and not first.put_columns:
        return first.put == range(shape[0]) and _fits(first, shape)
    if first.put_columns:
        columns = tuple(link.put_columns or range(0) for link in links)
        return all(link.put == range(shape[0]) for link in links) and rows_tile(columns, shape[1])
    by_slot = _grouped((link.slot, link) for link in links)
    slots = {None} if first.slot is None else set(range(first.hf_shape[0]))
    return (
        by_slot.keys() == slots
        and all(_fits(link, shape) for link in links)
        and all(rows_tile(tuple(link.put for link in own), shape[0]) for own in by_slot.values())
    )


def _fits(link: Link, matrix: Shape) -> bool:
    """Return whether the rows that the link takes have the shape of the rows that it puts."""
    return (
        _matrix_shape(link) == matrix
        and link.megatron_shape[1:] == matrix[1:]
        and sum(map(len, link.take)) == len(link.put)
        and (not link.columns or rows_tile(link.columns, matrix[1]))
    )


def _matrix_shape(link: Link) -> Shape:
    """Return the shape of the link's HF matrix, outside any stack and with `put`'s axis first."""
    shape = link.hf_shape if link.slot is None else link.hf_shape[1:]
    return shape[::-1] if link.transposed else shape


def _grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)
