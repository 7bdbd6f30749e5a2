"""Translate between the keys of a distributed checkpoint and the names of a Megatron model.

`torch_dist` stores every tensor whole, whatever the parallel sizes were. Its keys differ from the
model's names in three ways:

    key                                              holds
    decoder.layers.mlp.linear_fc2.weight             all layers, stacked on a first axis
    ...mlp.experts.experts.linear_fc1.weight         all experts, stacked on a further axis
    ...self_attention.in_proj.weight.query           one section of a fused tensor

`from_keys` undoes all three for reading, and `to_keys` applies them for writing.
"""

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
from unshard.arch.megatron.settings import GLU_INTERLEAVING, PARALLEL_SIZES
from unshard.arch.names.adapters import Factor, factor_of
from unshard.converters.findings import Findings, about
from unshard.converters.gather.cuts import Joiner
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.split_experts import one_by_one
from unshard.converters.sources.catalogue import MOST_TENSORS, Catalogue
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors, concat, rows

LayerKeys = Literal["auto", "stacked", "per-layer"]
UnusualKeys = Mapping[tuple[str, str], Mapping[int, str]]
"""A stack and a key that is no module's name -> the module that the key means in each layer."""
_SECTION = re.compile(r"(.+\.(?:weight|bias))(\.\w+|_\w)", re.DOTALL)


def from_keys(stored: Catalogue, producer_spec: ProducerSpec, findings: Findings) -> Catalogue:
    """Return a catalogue that has each tensor whole, under the name that it has in the model."""
    _check_count(stored.tensors, producer_spec)
    _check_rows_are_plain(stored, producer_spec)
    whole = replace(stored, tensors={}, replicas=list(stored.replicas))
    unusual = _unusual_keys(producer_spec)
    for key, tensor in stored.tensors.items():
        for name, of_layer in _split_layers(key, tensor, producer_spec, unusual):
            for own, part in one_by_one(name, of_layer, producer_spec, producer_spec.experts):
                whole.add(own, part)
    joined = _join_sections(whole.tensors, producer_spec)
    if stored.keyed:
        _put_adapters_in_order(whole.tensors, joined, producer_spec)
        _check_sections_were_apart(whole.tensors, joined, producer_spec, findings)
        _check_not_fully_sharded(whole.tensors, producer_spec, findings)
        whole.parallel_sizes = (
            _tp_sizes_in_chunks(whole.tensors, producer_spec) | stored.parallel_sizes
        )
    return whole


def _check_count(stored: Tensors, producer_spec: ProducerSpec) -> None:
    """Refuse a few bytes of metadata that claim millions of layers and experts."""
    count = 0
    for key, tensor in stored.items():
        place = producer_spec.in_stack(key)
        stacked_axes = [place and place.number is None, GROUPED_EXPERTS.fullmatch(key)]
        count += prod(tensor.shape[: sum(map(bool, stacked_axes))])
        if count > MOST_TENSORS:
            raise UnshardError(
                f"with {key}, the checkpoint holds over {MOST_TENSORS:,} tensors, the limit."
            )


def _check_rows_are_plain(stored: Catalogue, producer_spec: ProducerSpec) -> None:
    """Refuse the saves in which the order of a fused tensor's rows depends on the TP size."""
    for setting in GLU_INTERLEAVING:
        if block := stored.settings.get(setting):
            raise UnshardError(
                f"the run has {setting}={block}, which interleaves gate and up rows. Save it with "
                "Megatron-Bridge or Megatron-LM 0.21, which undo that, and convert that save."
            )
    tp = stored.settings.get(PARALLEL_SIZES["tp"])
    if not stored.in_rank_order or tp == 1:
        return
    for name in stored.tensors:
        factor, cut = factor_of(name, megatron=True), _cut_of(name, producer_spec)
        has_all_sections = not factor or (factor.side == "B" and not factor.part)
        if has_all_sections and cut and cut.sections:
            raise UnshardError(
                f"{name} is stored with its sections under one key, and with TP "
                f"{tp or 'not recorded'}: unshard does not read that variant of fsdp_dtensor. "
                "Save it again with `--ckpt-format torch_dist`."
            )


def _unusual_keys(producer_spec: ProducerSpec) -> UnusualKeys:
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for layer in {link.layer for link in producer_spec.sample if link.layer}:
        for module, key in layer.keys:
            found[layer.stack, key][layer.number] = module
    return found


def _split_layers(
    key: str, tensor: LazyTensor, producer_spec: ProducerSpec, unusual: UnusualKeys
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield the name and the tensor of each layer that a key holds."""
    place = producer_spec.in_stack(key)
    if not place or not tensor.shape:
        yield key, tensor
        return
    first, dot, rest = place.rest.partition(".")
    module_in = unusual.get((place.stack, first), {})
    count = tensor.shape[0]
    if place.number is not None:
        layers = {place.number: tensor}
    elif count > MOST_LAYERS:
        raise UnshardError(f"{key} claims {count:,} layers; the limit is {MOST_LAYERS}.")
    else:
        # A module that only some layers have is stacked over those layers alone.
        numbers = sorted(module_in) if len(module_in) == count else range(count)
        layers = dict(zip(numbers, tensor.unstack()))
    for number, part in layers.items():
        yield canonical(f"{place.stack}.{number}.{module_in.get(number, first)}{dot}{rest}"), part


def _cut_of(name: str, producer_spec: ProducerSpec) -> Cut | None:
    link = producer_spec.weight_link(name)
    return link.cut if link else None


def _join_sections(tensors: Tensors, producer_spec: ProducerSpec) -> set[str]:
    """Replace each complete set of sections by its whole tensor, and return the new names."""
    joined = set()
    for name in dict.fromkeys(found[1] for found in map(_SECTION.fullmatch, tensors) if found):
        cut = _cut_of(name, producer_spec)
        keys = [name + suffix for suffix in cut.keys] if cut else []
        if keys and name not in tensors and all(key in tensors for key in keys):
            with about(name):
                tensors[name] = concat([tensors.pop(key) for key in keys])
            joined.add(name)
    return joined


def _row_chunks(tensor: LazyTensor) -> int:
    """Return how many runs of rows the tensor was saved in, which shows how ranks shared it."""
    return len({piece.box[:1] for piece in tensor.pieces})


def _put_adapters_in_order(tensors: Tensors, joined: set[str], producer_spec: ProducerSpec) -> None:
    """Reorder the rows of each LoRA B that its saver did not treat like the adapted weight."""
    names = {factor: name for name in tensors if (factor := factor_of(name, megatron=True))}
    for factor, name in names.items():
        cut = _cut_of(name, producer_spec)
        if factor.side == "B" and name not in joined and cut and cut.sections:
            down = tensors.get(names.get(factor._replace(side="A"), ""))
            tp = _row_chunks(down) if down else 1
            tensors[name] = _in_row_order(name, tensors[name], factor, cut, tp)


def _in_row_order(name: str, up: LazyTensor, factor: Factor, cut: Cut, tp: int) -> LazyTensor:
    """Return a B factor in the adapted weight's order. `tp` ranks saved the factor."""
    chunks = _row_chunks(up)
    if factor.part:
        if tp < 2 or chunks != 2 * tp:
            return up
        # The saver split each rank's rows of a lone gate or up adapter, as if they held both.
        size = up.shape[0] // chunks
        order = (half * tp + rank for rank in range(tp) for half in (0, 1))
        return rows(up, (range(chunk * size, (chunk + 1) * size) for chunk in order))
    if cut.whole_too and not factor.peft and chunks != tp:
        return up
    # The saver kept each rank's rows in one chunk, with the rank's share of every section.
    shares = sorted({piece.box[0] for piece in up.pieces}, key=lambda share: share.start)
    return (
        Joiner([]).join_by_cut(cut, name, [up.take(0, share) for share in shares]) if shares else up
    )


def _check_sections_were_apart(
    tensors: Tensors, joined: set[str], producer_spec: ProducerSpec, findings: Findings
) -> None:
    """Refuse sections that several TP ranks saved under one key: their rows are in rank order."""
    for name, link in producer_spec.links.items():
        needs_keys = link.cut and link.cut.sections and not link.cut.whole_too
        if needs_keys and name in tensors and name not in joined and _row_chunks(tensors[name]) > 1:
            findings.problems.append(
                f"{name} is stored in several chunks under one key, but by the spec its sections "
                "have keys of their own. Check the architecture and --producer."
            )
            return


def _check_not_fully_sharded(
    tensors: Tensors, producer_spec: ProducerSpec, findings: Findings
) -> None:
    """Detect torch's FSDP2 by the final norm: nothing else cuts a vector that TP replicates."""
    links = [link for name, link in producer_spec.links.items() if name in tensors]
    final_norms = (link for link in links if link.norm_offset is not None and not link.layer)
    fused = [link.megatron for link in links if link.cut and link.cut.sections]
    if fused and any(_row_chunks(tensors[link.megatron]) > 1 for link in final_norms):
        text = (
            "the checkpoint was saved under torch's FSDP2 (--use-torch-fsdp2). Some releases of "
            f"Megatron then store the rows of fused tensors such as {fused[-1]} out of order, and "
            "no file says whether this release did; load it in the same Megatron and layout, and "
            "save it without FSDP2"
        )
        findings.mismatch(text, "use_torch_fsdp2")


def _tp_sizes_in_chunks(tensors: Tensors, producer_spec: ProducerSpec) -> dict[str, int]:
    """Return the TP and ETP sizes, which show in the chunks of the row-parallel matrices."""
    sizes = {}
    for name, tensor in tensors.items():
        factor = factor_of(name, megatron=True)
        link = producer_spec.links.get(f"{factor.module}.weight" if factor else name)
        if link and link.cut and link.cut.axis == 1 and (not factor or factor.side == "A"):
            column_chunks = {piece.box[1:] for piece in tensor.pieces}
            sizes["tp" if link.expert is None else "etp"] = len(column_chunks)
    return {axis: sizes[axis] for axis in ("tp", "etp") if axis in sizes}


@dataclass
class Entry:
    """The tensors that share one key."""

    parts: dict[Shape, LazyTensor] = field(default_factory=dict)
    """Each tensor by its index on the leading axes: `(layer, expert)`, one of the two, or `()`."""

    @cached_property
    def leading(self) -> Shape:
        """The lengths of the leading axes."""
        return tuple(1 + max(indexes) for indexes in zip(*self.parts))

    @property
    def first(self) -> LazyTensor:
        return next(iter(self.parts.values()))


def to_keys(tensors: Tensors, links: Mapping[str, Link], keys: LayerKeys) -> dict[str, Entry]:
    """Return a Megatron model's tensors under the keys of a distributed checkpoint.

    `links` has one link for each tensor. `keys` says whether a stack's layers share their keys.
    """
    stacked = _stacks_with_shared_keys(tensors, links, keys)
    layer_indexes: dict[str, dict[int, int]] = defaultdict(dict)
    entries: dict[str, Entry] = defaultdict(Entry)
    for name, tensor in tensors.items():
        link, layer = links[name], links[name].layer
        for key, index in _keys_in_layer(link, tensors) if layer else [(name, ())]:
            if layer and layer.stack in stacked:
                key = f"{layer.stack}.{key}"
                seen = layer_indexes[key]
                index = seen.setdefault(layer.number, len(seen)), *index
            elif layer:
                key = layer.prefix + key
            for suffix, part in _sections(tensor, link.cut):
                entries[key + suffix].parts[index] = part
    for key, entry in entries.items():
        if len({(part.dtype.name, part.shape) for part in entry.parts.values()}) > 1:
            raise UnshardError(
                f"the tensors of {key} differ in dtype or shape. Cast the model to one dtype, or "
                "use `--layer-keys per-layer`."
            )
    return dict(entries)


def _keys_in_layer(link: Link, tensors: Tensors) -> list[tuple[str, Shape]]:
    """Return the keys of a layer's tensor, less the layer's prefix, with any expert's index."""
    assert link.layer is not None
    layer, name = link.layer, link.megatron.removeprefix(link.layer.prefix)
    if expert := EXPERT.fullmatch(name):
        module, number, rest = expert.groups()
        key = GROUPED_EXPERT_KEY.format(module=module, tensor=rest)
        return [(_with_unusual_key(key, layer), (int(number),))]
    # A norm that the spec gives a key of its own is not inside the linear layer after the norm.
    stands_alone = name.rpartition(".")[0] in dict(layer.keys)
    keys = [name] if stands_alone else modules.dist_keys(layer.prefix, name, tensors)
    return [(_with_unusual_key(key, layer), ()) for key in keys]


def _with_unusual_key(name: str, layer: Layer) -> str:
    module, dot, rest = name.partition(".")
    return dict(layer.keys).get(module, module) + dot + rest


def _stacks_with_shared_keys(
    tensors: Tensors, links: Mapping[str, Link], keys: LayerKeys
) -> set[str]:
    """Return the stacks that have one key for all their layers.

    The spec decides. Where the spec is silent, layers share keys if they are alike.
    """
    contents: dict[Layer, set[tuple[str, Shape]]] = defaultdict(set)
    for name, tensor in tensors.items():
        if layer := links[name].layer:
            contents[layer].add((name.removeprefix(layer.prefix), tensor.shape))
    kinds_of_layer = defaultdict(set)
    for layer, held in contents.items():
        kinds_of_layer[layer.stack, layer.stacked].add(frozenset(held))
    found = set()
    for (stack, declared), kinds in kinds_of_layer.items():
        if declared is None and keys == "stacked" and len(kinds) > 1:
            raise UnshardError("unlike layers cannot be stacked. Use `--layer-keys per-layer`.")
        if declared or (declared is None and keys != "per-layer" and len(kinds) == 1):
            found.add(stack)
    return found


def _sections(tensor: LazyTensor, cut: Cut | None) -> list[tuple[str, LazyTensor]]:
    """Return the parts that a tensor is stored in, each with the suffix of its key."""
    if not cut or not cut.keys or cut.whole_too:
        return [("", tensor)]
    ends = zip(cut.keys, cut.sections, accumulate(cut.sections))
    return [(suffix, tensor.take(0, range(end - size, end))) for suffix, size, end in ends]


def extra_state_keys(entries: Mapping[str, Entry]) -> list[str]:
    """Return the `_extra_state` keys that Megatron's loader wants beside these entries."""
    keys: dict[str, None] = {}
    for key, entry in entries.items():
        section = _SECTION.fullmatch(key)
        grid = ".".join(map(str, entry.leading)) or "1"
        for module in modules.modules_with_state(section[1] if section else key):
            for index in entry.parts:
                place = ".".join(map(str, index)) or "0"
                keys[f"{module}._extra_state/shard_{place}_{grid}"] = None
    return list(keys)
