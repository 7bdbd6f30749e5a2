"""An HF model as the entries of a `torch_dist` checkpoint: the same links, followed backwards."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from unshard.arch import Spec, UnshardError
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.routes import Routes
from unshard.converters.problems import Problems
from unshard.converters.sources.names import EXPERT, FUSED_NORMS, LAYER
from unshard.converters.tensors import LazyTensor, Shape

LayerKeys = Literal["auto", "stacked", "per-layer"]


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


def megatron_entries(plan: Plan, spec: Spec, keys: LayerKeys) -> dict[str, Entry]:
    assert plan.model is not None
    config = plan.model.config
    Problems(spec.unmet_needs(config)).refuse()
    links = spec.links(config | {"num_labels": len(config.get("id2label") or ())}, plan.head)
    tensors = Routes(links, {}).backward({o.name: o.tensor for o in plan.model.outputs})
    layers: dict[str, set[str]] = defaultdict(set)
    for name in tensors:
        if (layer := LAYER.fullmatch(name)) and layer[1] == "decoder.layers":
            layers[layer[2]].add(layer[3])
    alike = len({frozenset(names) for names in layers.values()}) == 1
    if keys == "stacked" and not alike:
        raise UnshardError("dense and MoE layers cannot be stacked. Use `--layer-keys per-layer`.")
    entries: dict[str, Entry] = defaultdict(Entry)
    for name, tensor in tensors.items():
        for stored in _stored_names(name, tensors):
            key, index = _key(stored, stacked=alike and keys != "per-layer")
            entries[key].parts[index] = tensor
            if entries[key].first.dtype != tensor.dtype:
                raise UnshardError(f"the tensors of {key} differ in dtype. Cast the model to one.")
    return dict(entries)


def _stored_names(name: str, tensors: dict[str, LazyTensor]) -> Iterator[str]:
    """Megatron's layer specs disagree on some norms' keys; those are stored under both."""
    for fused, local in FUSED_NORMS.items():
        layer, found, parameter = name.rpartition(f".{local}")
        if found:
            linear = f"{layer}.{fused.removesuffix('layer_norm_')}weight"
            if linear in tensors or local == "pre_mlp_layernorm.":
                yield f"{layer}.{fused}{parameter}"
            if linear in tensors and f"{layer}.self_attention.linear_qkv.weight" in tensors:
                return
    yield name


def _key(name: str, stacked: bool) -> tuple[str, Shape]:
    index: Shape = ()
    if expert := EXPERT.fullmatch(name):
        name, index = f"{expert[1]}.experts.{expert[3]}", (int(expert[2]),)
    if stacked and (layer := LAYER.fullmatch(name)) and layer[1] == "decoder.layers":
        name, index = f"decoder.layers.{layer[3]}", (int(layer[2]), *index)
    return name, index


def extra_state_keys(entries: dict[str, Entry]) -> list[str]:
    """Megatron's loader wants an `_extra_state` entry for each module that may keep one."""
    keys: dict[str, None] = {}
    for key, entry in entries.items():
        module = key.rpartition(".")[0]
        modules = [module, re.sub(r"\.linear_proj$", ".core_attention", module)]
        for index in entry.parts:
            place, grid = (".".join(map(str, n)) for n in (index or (0,), entry.leading or (1,)))
            keys |= dict.fromkeys(f"{name}._extra_state/shard_{place}_{grid}" for name in modules)
    return list(keys)
