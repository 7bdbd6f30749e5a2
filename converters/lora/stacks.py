"""The stacks in which transformers holds a layer's experts, and their places on the Hub."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from unshard.arch.names.adapters import EXPERT_STACKS, MARKED_TRANSPOSED
from unshard.arch.names.rewrites import Rewrite
from unshard.converters.configs.hf_config import levels
from unshard.converters.hf_model import HfModel


class Place(NamedTuple):
    """A Hugging Face matrix: a tensor, or one slot of a tensor."""

    name: str
    slot: int | None


@dataclass
class Stack:
    """A parameter that holds one matrix for each expert of a layer."""

    name: str
    """The parameter's name in memory."""
    shape: tuple[int, int]
    """The shape of one expert's matrix, as `[out, in]`."""
    transposed: bool
    """Whether the Hub stores the matrices as `[in, out]`."""
    experts: dict[int, dict[Place, range]] = field(default_factory=lambda: defaultdict(dict))
    """For each expert, the Hugging Face matrices that its rows belong to."""


Stacks = dict[str, list[Stack]]
"""The stacks of each module, in the order of the module's parameters."""


def stacks_of(model: HfModel) -> Stacks:
    """Return a model's stacks of experts, by the name in memory of the module that holds them."""
    stacks = defaultdict(list)
    for stack in _by_links(model) if model.link_table else _by_names(model):
        stacks[stack.name.rpartition(".")[0]].append(stack)
    return dict(stacks)


def is_marked_transposed(model: HfModel) -> bool:
    """Tell whether transformers 5 tells PEFT that the model's experts are `[in, out]`."""
    return any(level.get("model_type") in MARKED_TRANSPOSED for level in levels(model.config))


def is_turned_on_loading(model: HfModel, stack: Stack) -> bool:
    """Tell whether transformers 5 holds a stack transposed, compared with the Hub's files."""
    rewrite = _reshape_of(model, stack.name)
    return rewrite is not None and [step[0] for step in rewrite.steps] == ["swap"]


def _reshape_of(model: HfModel, name: str) -> Rewrite | None:
    return next((each for each in model.names.rewrites.reshapes if each.apply(name)), None)


def _by_links(model: HfModel) -> Iterator[Stack]:
    assert model.link_table is not None
    found: dict[str, Stack] = {}
    for link in model.link_table.links:
        is_matrix = link.expert is not None and len(link.megatron_shape) == 2
        if not is_matrix or not (link.loaded_as or link.slot is not None):
            continue
        name, share, shares = link.loaded_as or (link.hf, 0, 1)
        *_, rows, columns = link.hf_shape
        if link.transposed:
            rows, columns = columns, rows
        if name not in found:
            in_memory = model.names.in_memory(name)
            found[name] = Stack(in_memory, (shares * rows, columns), link.transposed)
        own = range(share * rows, (share + 1) * rows)
        found[name].experts[link.expert or 0][Place(link.hf, link.slot)] = own
    return iter(found.values())


def _by_names(model: HfModel) -> Iterator[Stack]:
    """Find the stacks of a model that has no spec, from its tensors and transformers' renames."""
    holders: dict[str, None] = {}
    for name, tensor in model.tensors.items():
        if ".experts.0." in name:
            holder = model.names.in_memory(name).partition(".experts.0.")[0] + ".experts"
            holders[holder] = None
        elif len(tensor.shape) == 3:
            holders[model.names.in_memory(name).rpartition(".")[0]] = None
    for name in (f"{holder}.{parameter}" for holder in holders for parameter in EXPERT_STACKS):
        rewrite = _reshape_of(model, name)
        steps = [list(step) for step in rewrite.steps] if rewrite else []
        if not steps or steps[0][0] == "swap":
            yield from _stored_whole(model, name, bool(steps) or is_marked_transposed(model))
        elif rewrite and steps in ([["unstack"]], [["split", 1], ["unstack"]]):
            yield from _stored_apart(model, name, rewrite.apply(name) or [])


def _stored_whole(model: HfModel, name: str, transposed: bool) -> Iterator[Stack]:
    stored = model.names.on_hub(name)
    if stored in model.tensors and len(model.tensors[stored].shape) == 3:
        experts, rows, columns = model.tensors[stored].shape
        stack = Stack(name, (columns, rows) if transposed else (rows, columns), transposed)
        for expert in range(experts):
            stack.experts[expert][Place(stored, expert)] = range(stack.shape[0])
        yield stack


def _stored_apart(model: HfModel, name: str, patterns: list[str]) -> Iterator[Stack]:
    """Each of `patterns` names one share of an expert's rows, with `*` for the expert's number."""

    def shares(expert: int) -> list[str]:
        return [model.names.on_hub(pattern.replace("*", str(expert))) for pattern in patterns]

    experts = list(takewhile(lambda names: names[0] in model.tensors, map(shares, count())))
    if experts and len(model.tensors[experts[0][0]].shape) == 2:
        rows, columns = model.tensors[experts[0][0]].shape
        stack = Stack(name, (len(patterns) * rows, columns), transposed=False)
        for expert, names in enumerate(experts):
            for share, stored in enumerate(names):
                stack.experts[expert][Place(stored, None)] = range(share * rows, (share + 1) * rows)
        yield stack
