"""Split PEFT's adapters on stacked experts into one adapter for each matrix, and join them again.

A stack has one pair of factors. A holds the experts' rows one expert after another, and B holds
their columns in turns. With two experts and a rank of three:

    rows of A      0 0 0 1 1 1
    columns of B   0 1 0 1 0 1

`expert_order` describes the other layouts that occur.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.names.adapters import BASE_LAYER
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter, pair
from unshard.converters.lora.expert_order import recorded_grouped, recorded_transposed
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.stacks import Place, Stack
from unshard.converters.tensors.lazy import LazyTensor, Tensors, concat, overlay, zeros

log = logging.getLogger(__name__)


class _Pair(NamedTuple):
    """The factors of one stack."""

    a: LazyTensor
    b: LazyTensor
    grouped: bool
    """Whether B was stored as `[out, experts, rank]`, which shows its order."""


def split_stacks(
    wrappers: Mapping[str, Tensors], stacks: Sequence[Stack], model: HfModel, settings: LoraSettings
) -> Iterator[Adapter]:
    """Yield an adapter for each matrix of one layer's experts.

    Args:
        wrappers: The factors of each of PEFT's wrappers around the module that holds the experts.
        stacks: That module's stacks.
        model: The model that has the stacks.
        settings: The run's settings, which may say how the factors are laid out.
    """
    # Each adapted parameter wraps the module once more, so the first has the longest name.
    modules = sorted(wrappers, key=len, reverse=True)
    holder = BASE_LAYER.sub("", modules[0])
    pairs = [_pair_of(wrappers[module]) for module in modules]
    readings = _readings(pairs, stacks, settings)
    transposed = _is_transposed(readings, model, settings)
    chosen = readings[bool(transposed)]
    orders = [_is_grouped(own, stack, model, settings) for own, stack in zip(pairs, chosen)]
    if transposed is None or None in orders:
        raise _unknown_order(None in orders, transposed is None, grouped=any(orders))
    log.debug("The factors on %s are transposed: %s, grouped: %s.", holder, transposed, orders)
    for own, stack, grouped in zip(pairs, chosen, orders):
        module = f"{holder}.{stack.name.rpartition('.')[2]}"
        yield from _split(own, stack, module, bool(grouped), transposed)


def _pair_of(factors: Tensors) -> _Pair:
    if factors.keys() - {"A", "B"}:
        raise UnshardError("it holds more than lora_A and lora_B, which PEFT does not do there.")
    grouped = "B" in factors and len(factors["B"].shape) == 3
    if grouped:
        rows, experts, rank = factors["B"].shape
        factors = factors | {"B": factors["B"].reshaped((rows, experts * rank))}
    return _Pair(*pair(factors, "A", "B"), grouped)


def _readings(
    pairs: Sequence[_Pair], stacks: Sequence[Stack], settings: LoraSettings
) -> dict[bool, Sequence[Stack]]:
    """Return the stacks that the pairs fit with a plain product, and with a transposed one."""

    def fits(own: _Pair, stack: Stack, transposed: bool) -> bool:
        shape = own.b.shape[0], own.a.shape[1]
        divides = own.a.shape[0] % len(stack.experts) == 0
        return divides and stack.shape == (shape[::-1] if transposed else shape)

    def is_named(stack: Stack) -> bool:
        names = settings.names("target_parameters")
        return any(name.rpartition(".")[2] == stack.name.rpartition(".")[2] for name in names)

    named = list(filter(is_named, stacks))
    candidates = named if len(named) == len(pairs) else stacks
    # PEFT keeps the order of the parameters. Other libraries that write its format may not.
    for arranged in combinations, permutations:
        found = [
            (transposed, chosen)
            for transposed in (False, True)
            for chosen in arranged(candidates, len(pairs))
            if all(fits(own, stack, transposed) for own, stack in zip(pairs, chosen))
        ]
        if len(dict(found)) < len(found):
            raise UnshardError(
                "its factors fit several stacks of this model's experts. Put the run's "
                "adapter_config.json, which has target_parameters, beside the checkpoint."
            )
        if found:
            return dict(found)
    shapes = ", ".join(f"{list(own.b.shape)} and {list(own.a.shape)}" for own in pairs)
    raise UnshardError(
        f"its factors, {shapes}, fit no stack of this model's experts (target_parameters). "
        "Check that the base and the config are the run's."
    )


def _is_transposed(
    readings: Mapping[bool, Sequence[Stack]], model: HfModel, settings: LoraSettings
) -> bool | None:
    """Decide by the shapes. Square matrices leave it to the user's word or the run's files."""
    if len(readings) == 1:
        return next(iter(readings))
    asked = settings.expert_order
    if asked and asked.endswith("transposed"):
        return True
    recorded = recorded_transposed(settings, model, readings[False][0])
    return False if recorded is None and asked else recorded


def _is_grouped(own: _Pair, stack: Stack, model: HfModel, settings: LoraSettings) -> bool | None:
    if len(stack.experts) in (1, own.a.shape[0]):
        return False  # With one expert, or a rank of one, both orders are the same.
    recorded = own.grouped or recorded_grouped(settings, stack)
    if not settings.expert_order:
        return recorded
    asked = settings.expert_order.startswith("grouped")
    if recorded and not asked:
        model.findings.mismatch(
            f"--lora-experts is {settings.expert_order}, but the adapter records that its lora_B "
            "is grouped by expert"
        )
    return asked


def _unknown_order(columns: bool, sides: bool, grouped: bool) -> UnshardError:
    order = "grouped" if grouped else "interleaved"
    doubts = []
    if columns:
        doubts.append(
            "Unsloth trained it, and recorded no single lora_B_layout. Give `--lora-experts "
            "grouped` if the run used Unsloth 2026.9.5 or older with its default kernels for "
            "experts, and `--lora-experts interleaved` otherwise."
        )
    if sides:
        ending = "Add `-transposed` to the value" if columns else f"Give `{order}-transposed`"
        usual = "" if columns else f" Give `--lora-experts {order}` for PEFT 0.19.1 or later."
        doubts.append(
            "The experts' matrices are square, and no peft_version settles which factor "
            f"multiplies the input.{usual} {ending} if lora_A has the side of the output, as it "
            "has for most families before PEFT 0.19.1. docs/lora.md has the table."
        )
    return UnshardError(f"the order of its factors cannot be known. {' '.join(doubts)}")


def _split(
    own: _Pair, stack: Stack, module: str, grouped: bool, transposed: bool
) -> Iterator[Adapter]:
    count = len(stack.experts)
    rank = own.a.shape[0] // count
    for expert, places in stack.experts.items():
        block = range(expert * rank, (expert + 1) * rank)
        down = own.a.take(0, block)
        up = own.b.take(1, block if grouped else range(expert, count * rank, count))
        if transposed:
            down, up = up.transposed(), down.transposed()
        for (name, slot), rows in places.items():
            b = up.take(0, rows)
            yield Adapter(
                name=name, module=module, a=down, b=b, slot=slot, transposed=stack.transposed
            )


def join_stack(
    stack: Stack, adapters: Mapping[Place, Adapter], settings: LoraSettings, transposed: bool
) -> tuple[Adapter, int]:
    """Return one adapter for a whole stack, and the rank that each expert has in it.

    `transposed` says whether PEFT expects the transposed product on this stack.
    """
    experts = [
        {adapters[place]: rows for place, rows in places.items() if place in adapters}
        for places in stack.experts.values()
    ]
    every = [adapter for expert in experts for adapter in expert]
    kinds = {(each.rank, each.alpha, each.a.dtype, each.b.dtype) for each in every}
    if len(kinds) > 1 or any(adapter.magnitude for adapter in every):
        raise UnshardError(
            f"the adapter cannot be written alone: PEFT needs one rank and alpha, and no DoRA, "
            f"for all experts in {stack.name}. Use --lora merge."
        )
    first, width = every[0], stack.shape[1]
    # Gate and up share their A if one fused adapter trained them. Otherwise the ranks add up.
    shared = all(len({adapter.a for adapter in expert}) < 2 for expert in experts)
    rank = first.rank * (1 if shared else max(map(len, experts)))
    downs, ups = [], []
    for number, (expert, places) in enumerate(zip(experts, stack.experts.values())):
        own = [adapter.a for adapter in expert][: 1 if shared else None]
        down = concat([*own, zeros((rank - len(own) * first.rank, width), first.a.dtype)])
        blocks = {rows: zeros((len(rows), rank), first.b.dtype) for rows in places.values()}
        for index, (adapter, rows) in enumerate(expert.items()):
            blocks[rows] = _padded(adapter.b, 0 if shared else index * first.rank, rank)
        up = concat(list(blocks.values()))
        if transposed:
            down, up = up.transposed(), down.transposed()
        downs.append(down)
        columns = range(number, len(experts) * rank, len(experts))
        ups.append(up.spread(1, columns, len(experts) * rank))
    alpha = settings.scale(first.alpha, first.rank) / settings.scale(1, rank)
    joined = Adapter(
        name=stack.name, module=stack.name, a=concat(downs), b=overlay(ups), alpha=round(alpha, 9)
    )
    return joined, rank


def _padded(b: LazyTensor, start: int, width: int) -> LazyTensor:
    """Return B as the columns from `start` of a matrix of zeros that has `width` columns."""
    rows, own = b.shape
    before, after = zeros((rows, start), b.dtype), zeros((rows, width - start - own), b.dtype)
    return concat([before, b, after], 1)
