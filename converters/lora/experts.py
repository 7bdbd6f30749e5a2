"""Adapters on experts, in the form that PEFT gives them under transformers 5.

There a layer's experts are two stacked parameters, each with one pair of factors: A holds the
experts' rows one after another, and B their columns in turns.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.tensors.lazy import LazyTensor, concat, overlay, zeros


class Place(NamedTuple):
    """An HF matrix: a tensor, or one slot of it."""

    name: str
    slot: int | None


@dataclass
class Stack:
    name: str
    """The parameter's name in memory."""
    shape: tuple[int, int]
    """Of one expert, as `[out, in]`."""
    transposed: bool
    experts: dict[int, dict[Place, range]] = field(default_factory=lambda: defaultdict(dict))
    """For each expert, the HF matrices that its rows are."""


Stacks = dict[str, list[Stack]]
"""By the module that holds them, in the order of its parameters."""


def stacks_of(link_table: LinkTable | None) -> Stacks:
    found: dict[str, Stack] = {}
    for link in link_table.links if link_table else ():
        if link.expert is None or len(link.megatron_shape) != 2:
            continue
        if link.loaded_as or link.slot is not None:
            name, share, shares = link.loaded_as or (link.hf, 0, 1)
            rows, columns = link.hf_shape[-2:][:: -1 if link.transposed else 1]
            if name not in found:
                found[name] = Stack(name, (shares * rows, columns), link.transposed)
            own = range(share * rows, (share + 1) * rows)
            found[name].experts[link.expert][Place(link.hf, link.slot)] = own
    stacks = defaultdict(list)
    for name, stack in found.items():
        stacks[name.rpartition(".")[0]].append(stack)
    return dict(stacks)


def split_stack(a: LazyTensor, b: LazyTensor, stacks: Sequence[Stack]) -> Iterator[Adapter]:
    """PEFT's keys do not name the parameter, so the factors' shapes tell which of these it is."""
    fitting = [stack for stack in stacks if stack.shape == (b.shape[0], a.shape[1])]
    if len(fitting) != 1 or a.shape[0] % len(fitting[0].experts):
        raise UnshardError(
            f"its factors, {list(b.shape)} and {list(a.shape)}, fit no stack of this model's "
            "experts (target_parameters). Check the config, or merge it with the run's PEFT."
        )
    (stack,) = fitting
    count = len(stack.experts)
    rank = a.shape[0] // count
    for expert, places in stack.experts.items():
        down = a.take(0, range(expert * rank, (expert + 1) * rank))
        up = b.take(1, range(expert, count * rank, count))
        for (name, slot), rows in places.items():
            yield Adapter(
                name=name,
                module=stack.name,
                a=down,
                b=up.take(0, rows),
                slot=slot,
                transposed=stack.transposed,
            )


def join_stack(
    stack: Stack, adapters: Mapping[Place, Adapter], settings: LoraSettings
) -> tuple[Adapter, int]:
    """The reverse of `split_stack`: one adapter, and the rank that each expert has in it."""
    experts = [
        {adapters[place]: rows for place, rows in places.items() if place in adapters}
        for places in stack.experts.values()
    ]
    every = [adapter for expert in experts for adapter in expert]
    kinds = {(x.rank, x.alpha, x.a.dtype, x.b.dtype) for x in every}
    if len(kinds) > 1 or any(adapter.magnitude for adapter in every):
        raise UnshardError(
            f"the adapter cannot be written alone: PEFT needs one rank and alpha, and no DoRA, "
            f"for all experts in {stack.name}. Use --lora merge."
        )
    first, width = every[0], stack.shape[1]
    # Gate and up share their A if one fused adapter trained them; otherwise the ranks add up.
    shared = all(len({adapter.a for adapter in expert}) < 2 for expert in experts)
    rank = first.rank * (1 if shared else max(map(len, experts)))
    downs, ups = [], []
    for number, (expert, places) in enumerate(zip(experts, stack.experts.values())):
        own = [adapter.a for adapter in expert][: 1 if shared else None]
        downs += [*own, zeros((rank - len(own) * first.rank, width), first.a.dtype)]
        blocks = {rows: zeros((len(rows), rank), first.b.dtype) for rows in places.values()}
        for index, (adapter, rows) in enumerate(expert.items()):
            blocks[rows] = _padded(adapter.b, 0 if shared else index * first.rank, rank)
        columns = range(number, len(experts) * rank, len(experts))
        ups.append(concat(list(blocks.values())).spread(1, columns, len(experts) * rank))
    alpha = settings.scale(first.alpha, first.rank) / settings.scale(1, rank)
    joined = Adapter(
        name=stack.name, module=stack.name, a=concat(downs), b=overlay(ups), alpha=round(alpha, 9)
    )
    return joined, rank


def _padded(b: LazyTensor, start: int, width: int) -> LazyTensor:
    rows, own = b.shape
    before, after = zeros((rows, start), b.dtype), zeros((rows, width - start - own), b.dtype)
    return concat([before, b, after], 1)
