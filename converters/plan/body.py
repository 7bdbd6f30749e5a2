"""A model's tensors under HF's names, each checked against what the config implies."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from unshard.arch import Link, Spec
from unshard.arch.language.errors import listing, spans
from unshard.converters.plan.routes import Routes
from unshard.converters.problems import Problems
from unshard.converters.sources.names import is_bookkeeping
from unshard.converters.tensors import LazyTensor, Shape

_PADDED = "embedding", "lm_head"
_SHOWN = 6


def hf_tensors(
    stored: Mapping[str, LazyTensor],
    heads: Mapping[str, LazyTensor],
    megatron: bool,
    spec: Spec,
    routes: Routes,
    problems: Problems,
) -> tuple[dict[str, LazyTensor], set[str]]:
    """The HF tensors that can be made, and the names of the source's tensors that are there."""
    side = routes.by_megatron if megatron else routes.by_hf
    tensors = dict(stored) if megatron else _as_on_disk(stored, spec, routes)
    for role, link in routes.roles.items():
        if role in heads:
            tensors[link.megatron if megatron else link.hf] = heads[role]
    if unknown := [name for name in tensors if name not in side]:
        quantised = any(re.search(r"scale|blocks$|qweight", name) for name in unknown)
        problems.append(
            f"the checkpoint holds {listing(unknown)}, which a {spec.name} model with this config "
            + (
                "does not have: it looks quantised. Use the unquantised weights."
                if quantised
                else ""
            )
            + ("" if quantised else "does not have. Check the architecture and the config.")
        )
    fitting, faults = {}, []
    for name, tensor in tensors.items():
        if name in side:
            link = side[name][0]
            shape = link.megatron_shape if megatron else link.hf_shape
            if megatron and link.role in _PADDED and tensor.shape[:1] > shape[:1]:
                tensor = tensor.take(0, range(shape[0]))
            if fault := _fault(name, tensor, shape):
                faults.append(fault)
            else:
                fitting[name] = tensor
    problems += faults[:_SHOWN]
    if len(faults) > _SHOWN:
        problems.append(f"{len(faults) - _SHOWN} more tensors do not fit the config.")
    return routes.forward(fitting, problems) if megatron else fitting, set(tensors)


def _fault(name: str, tensor: LazyTensor, shape: Shape) -> str | None:
    if not tensor.dtype.castable:
        return f"{name} is quantised ({tensor.dtype}). Use the unquantised weights."
    if tensor.shape != shape:
        return (
            f"{name} is {list(tensor.shape)}, but the config implies {list(shape)}. Check that "
            "the config is this model's, and that no rank's file is missing."
        )
    return None


def _as_on_disk(
    stored: Mapping[str, LazyTensor], spec: Spec, routes: Routes
) -> dict[str, LazyTensor]:
    """Undoes what transformers 5 does on loading: it renames tensors, and fuses experts."""
    tensors = {
        disk_name(name, spec): tensor for name, tensor in stored.items() if not is_bookkeeping(name)
    }
    fused: dict[str, list[Link]] = defaultdict(list)
    for link in routes.links:
        if link.loaded_as and link.loaded_as[0] in tensors:
            fused[link.loaded_as[0]].append(link)
    for name, links in fused.items():
        count = 1 + max(link.expert or 0 for link in links)
        (rows, columns), shares = links[0].hf_shape, len(links) // count
        if tensors[name].shape == (count, shares * rows, columns):
            experts = tensors.pop(name).unstack()
            for link in links:
                start = link.loaded_as[1] * rows if link.loaded_as else 0
                tensors[link.hf] = experts[link.expert or 0].take(0, range(start, start + rows))
    return tensors


def disk_name(name: str, spec: Spec) -> str:
    for on_disk, loaded in spec.loaded_names.items():
        if name.endswith(f".{loaded}"):
            return name.removesuffix(loaded) + on_disk
    return name


def missing(links: Collection[Link], megatron: bool, way_out: str) -> Iterator[str]:
    """Names what these links lack; experts by their numbers."""
    experts: dict[int, set[int]] = defaultdict(set)
    for link in links:
        if link.expert is not None and (layer := re.search(r"\.(\d+)\.", link.hf)):
            experts[int(layer[1])].add(link.expert)
    layers = defaultdict(list)
    for layer_number, numbers in experts.items():
        layers[spans(numbers)].append(layer_number)
    names = dict.fromkeys(link.megatron if megatron else link.hf for link in links)
    if any(link.expert is None for link in links):
        yield f"the checkpoint lacks {listing(names, 6)}, which the config implies. {way_out}"
        return
    for absent, where in list(layers.items())[:_SHOWN]:
        yield (
            f"experts {absent} are missing from layers {spans(where)} ({listing(names, 1)}). "
            "Copy every expert-parallel rank's files; verl before 0.4.1 saved only some of them."
        )
