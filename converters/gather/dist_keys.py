"""The keys of a distributed checkpoint, which stack layers and experts and hold sections apart."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Literal

from unshard.arch import Cut, Link, UnshardError
from unshard.arch.language.expr import MOST_LAYERS
from unshard.arch.language.links import Layer
from unshard.arch.megatron import modules
from unshard.arch.megatron.modules import EXPERT, GROUPED_EXPERT_KEY, GROUPED_EXPERTS, canonical
from unshard.arch.names.adapters import Factor, factor_of
from unshard.converters.findings import Findings, Mismatch, about
from unshard.converters.gather.cuts import Joiner
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.split_experts import one_by_one
from unshard.converters.sources.catalogue import MOST_TENSORS, Catalogue
from unshard.converters.tensors.lazy import LazyTensor, Shape, concat, rows

LayerKeys = Literal["auto", "stacked", "per-layer"]
Tensors = dict[str, LazyTensor]
_SECTION = re.compile(r"(.+\.(?:weight|bias))(\.\w+|_\w)", re.DOTALL)


def from_keys(stored: Catalogue, layout: ProducerSpec, findings: Findings) -> Catalogue:
    """Each tensor whole, under the name that it has in the model."""
    _check_count(stored.tensors, layout)
    whole = replace(stored, tensors={}, replicas=list(stored.replicas))
    renamed = _renamed_modules(layout)
    for key, tensor in stored.tensors.items():
        for name, layer in _per_layer(key, tensor, layout, renamed):
            for own, part in one_by_one(name, layer, layout, layout.experts):
                whole.add(own, part)
    joined = _join_sections(whole.tensors, layout)
    if stored.keyed:
        _put_adapters_in_order(whole.tensors, joined, layout)
        _check_sections_were_apart(whole.tensors, joined, layout, findings)
        _check_not_fully_sharded(whole.tensors, layout, findings)
        whole.layout = _sizes_in_chunks(whole.tensors, layout) | stored.layout
    return whole


def _check_count(stored: Tensors, layout: ProducerSpec) -> None:
    """A few bytes of metadata can claim millions of layers and experts."""
    count = 0
    for key, tensor in stored.items():
        place = layout.in_stack(key)
        stacked = bool(place and place[1] is None) + bool(GROUPED_EXPERTS.fullmatch(key))
        count += prod(tensor.shape[:stacked])
        if count > MOST_TENSORS:
            raise UnshardError(f"with {key}, it holds over {MOST_TENSORS:,} tensors, the limit.")


def _renamed_modules(layout: ProducerSpec) -> dict[tuple[str, str], dict[int, str]]:
    """A stack and a module's unusual key -> the layers that have it, and its name in each."""
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for layer in {link.layer for link in layout.sample if link.layer}:
        for module, key in layer.keys:
            found[layer.stack, key][layer.number] = module
    return found


def _per_layer(
    key: str,
    tensor: LazyTensor,
    layout: ProducerSpec,
    renamed: Mapping[tuple[str, str], dict[int, str]],
) -> Iterator[tuple[str, LazyTensor]]:
    place = layout.in_stack(key)
    if not place or not tensor.shape:
        yield key, tensor
        return
    stack, number, rest = place
    if number is None and tensor.shape[0] > MOST_LAYERS:
        raise UnshardError(f"{key} claims {tensor.shape[0]:,} layers; the limit is {MOST_LAYERS}.")
    module, dot, inner = rest.partition(".")
    names = renamed.get((stack, module), {})
    # A module that only some layers have is stacked over those alone.
    layers = sorted(names) if len(names) == tensor.shape[0] else range(tensor.shape[0])
    for layer, part in zip(layers, tensor.unstack()) if number is None else [(number, tensor)]:
        yield canonical(f"{stack}.{layer}.{names.get(layer, module)}{dot}{inner}"), part


def _cut_of(name: str, layout: ProducerSpec) -> Cut | None:
    """An adapter's B has the rows of the weight that it adapts."""
    factor = factor_of(name, megatron=True)
    link = layout.link(f"{factor.module}.weight" if factor else name)
    return link.cut if link else None


def _join_sections(tensors: Tensors, layout: ProducerSpec) -> set[str]:
    joined = set()
    for name in dict.fromkeys(found[1] for found in map(_SECTION.fullmatch, tensors) if found):
        cut = _cut_of(name, layout)
        if cut and cut.keys and name not in tensors and all(name + k in tensors for k in cut.keys):
            with about(name):
                tensors[name] = concat([tensors.pop(name + key) for key in cut.keys])
            joined.add(name)
    return joined


def _row_chunks(tensor: LazyTensor) -> int:
    return len({piece.box[:1] for piece in tensor.pieces})


def _put_adapters_in_order(tensors: Tensors, joined: set[str], layout: ProducerSpec) -> None:
    """Savers treat some B matrices unlike their base. The chunks show the TP size that saved."""
    factors = {factor: name for name in tensors if (factor := factor_of(name, megatron=True))}
    for factor, name in factors.items():
        cut = _cut_of(name, layout) if factor.side == "B" and name not in joined else None
        if cut and cut.sections:
            down = tensors.get(factors.get(factor._replace(side="A"), ""))
            tensors[name] = _in_row_order(name, tensors[name], down, factor, cut)


def _in_row_order(
    name: str, up: LazyTensor, down: LazyTensor | None, factor: Factor, cut: Cut
) -> LazyTensor:
    chunks, tp = _row_chunks(up), _row_chunks(down) if down else 1
    if factor.part:
        if tp < 2 or chunks != 2 * tp:
            return up
        # A lone gate or up adapter is split in halves too, as if it held both.
        size = up.shape[0] // chunks
        order = (half * tp + rank for rank in range(tp) for half in (0, 1))
        return rows(up, (range(chunk * size, (chunk + 1) * size) for chunk in order))
    if cut.whole_too and not factor.peft and chunks != tp:
        return up
    # Each rank's rows were saved in one piece, with its share of every section.
    sides = sorted({piece.box[0] for piece in up.pieces}, key=lambda side: side.start)
    return Joiner([]).by(cut, name, [up.take(0, side) for side in sides]) if sides else up


def _check_sections_were_apart(
    tensors: Tensors, joined: set[str], layout: ProducerSpec, findings: Findings
) -> None:
    """Under one key, the rows of several TP ranks would be in rank order."""
    for name, link in layout.links.items():
        apart = link.cut and link.cut.sections and not link.cut.whole_too
        if apart and name in tensors and name not in joined and _row_chunks(tensors[name]) > 1:
            findings.problems.append(
                f"{name} is stored in several chunks under one key, but by the spec its sections "
                "have keys of their own. Check the architecture and --producer."
            )
            return


def _check_not_fully_sharded(tensors: Tensors, layout: ProducerSpec, findings: Findings) -> None:
    """Only torch's FSDP2 cuts a vector that every TP rank holds whole."""
    links = [link for name, link in layout.links.items() if name in tensors and link.cut]
    norms = (link for link in links if link.norm_offset is not None and not link.layer)
    fused = [link.megatron for link in links if link.cut and link.cut.sections]
    if fused and any(_row_chunks(tensors[link.megatron]) > 1 for link in norms):
        findings.mismatches.append(
            Mismatch(
                "the checkpoint was saved under torch's FSDP2 (--use-torch-fsdp2), for which "
                f"Megatron has stored the rows of {fused[-1]} and its like out of order, and no "
                "file says whether this release did; load it in the same Megatron and layout, and "
                "save it without FSDP2",
                "use_torch_fsdp2",
                moves_rows=True,
            )
        )


def _sizes_in_chunks(tensors: Tensors, layout: ProducerSpec) -> dict[str, int]:
    """Only the TP sizes show there."""
    sizes = {}
    for name, tensor in tensors.items():
        factor = factor_of(name, megatron=True)
        link = layout.links.get(f"{factor.module}.weight" if factor else name)
        if link and link.cut and link.cut.axis == 1 and (not factor or factor.side == "A"):
            sizes["tp" if link.expert is None else "etp"] = len({p.box[1:] for p in tensor.pieces})
    return dict(sorted(sizes.items(), reverse=True))


@dataclass
class Entry:
    """Tensors that share a key, by their index on the leading layer and expert axes."""

    parts: dict[Shape, LazyTensor] = field(default_factory=dict)

    @cached_property
    def leading(self) -> Shape:
        return tuple(1 + max(indexes) for indexes in zip(*self.parts))

    @property
    def first(self) -> LazyTensor:
        return next(iter(self.parts.values()))


def to_keys(tensors: Tensors, links: Mapping[str, Link], keys: LayerKeys) -> dict[str, Entry]:
    """The reverse of `from_keys`."""
    stacked = _stacked(tensors, links, keys)
    layers_of: dict[str, dict[int, int]] = defaultdict(dict)
    entries: dict[str, Entry] = defaultdict(Entry)
    for name, tensor in tensors.items():
        link, layer = links[name], links[name].layer
        prefix = layer.prefix if layer else ""
        for key in _keys_in_layer(name, layer, tensors) if layer else [name]:
            index: Shape = ()
            if expert := EXPERT.fullmatch(key):
                key = GROUPED_EXPERT_KEY.format(module=expert[1], tensor=expert[3])
                index = (int(expert[2]),)
            if layer and layer.stack in stacked:
                key = f"{layer.stack}.{key}"
                index = layers_of[key].setdefault(layer.number, len(layers_of[key])), *index
            else:
                key = prefix + key
            for suffix, part in _sections(tensor, link.cut):
                entry = entries[key + suffix]
                entry.parts[index] = part
                if (entry.first.dtype, entry.first.shape) != (part.dtype, part.shape):
                    raise UnshardError(
                        f"the tensors of {key} differ in dtype or shape. Cast the model to one "
                        "dtype, or use `--layer-keys per-layer`."
                    )
    return dict(entries)


def _keys_in_layer(name: str, layer: Layer, tensors: Tensors) -> Iterator[str]:
    own, unusual = name.removeprefix(layer.prefix), dict(layer.keys)
    # A norm that the spec gives a key of its own is not inside the linear layer after it.
    alone = own.rpartition(".")[0] in unusual
    for key in [own] if alone else modules.dist_keys(layer.prefix, own, tensors):
        module, dot, rest = key.partition(".")
        yield unusual.get(module, module) + dot + rest


def _stacked(tensors: Tensors, links: Mapping[str, Link], keys: LayerKeys) -> set[str]:
    """The stacks that have one key for all their layers."""
    layers: dict[tuple[str, bool | None], dict[int, set[tuple[str, Shape]]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if layer := links[name].layer:
            held = layers[layer.stack, layer.stacked].setdefault(layer.number, set())
            held.add((name.removeprefix(layer.prefix), tensor.shape))
    found = set()
    for (stack, declared), held_by in layers.items():
        alike = len(set(map(frozenset, held_by.values()))) == 1
        if keys == "stacked" and declared is None and not alike:
            raise UnshardError("unlike layers cannot be stacked. Use `--layer-keys per-layer`.")
        if (alike and keys != "per-layer") if declared is None else declared:
            found.add(stack)
    return found


def _sections(tensor: LazyTensor, cut: Cut | None) -> Iterator[tuple[str, LazyTensor]]:
    if not cut or not cut.keys or cut.whole_too:
        yield "", tensor
        return
    for key, size, end in zip(cut.keys, cut.sections, accumulate(cut.sections)):
        yield key, tensor.take(0, range(end - size, end))


def extra_state_keys(entries: Mapping[str, Entry]) -> list[str]:
    """Megatron's loader wants an `_extra_state` entry for each module that may keep one."""
    keys: dict[str, None] = {}
    for key, entry in entries.items():
        owners = modules.modules_with_state(found[1] if (found := _SECTION.fullmatch(key)) else key)
        for index in entry.parts:
            place, grid = (".".join(map(str, n)) for n in (index or (0,), entry.leading or (1,)))
            keys |= dict.fromkeys(f"{name}._extra_state/shard_{place}_{grid}" for name in owners)
    return list(keys)
