"""Choosing which of a model's matrices to quantise.

A preset takes the projections that every loader will read rightly. `--quantize config` takes those
that the published model has quantised, or that its config does not keep plain.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from unshard.arch import Link, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.experts import name_apart
from unshard.arch.megatron.precision import is_interleaved, is_projection
from unshard.arch.names import servers, transformers
from unshard.converters.configs.hf_config import class_of
from unshard.converters.gather.hf_forms import form_of, in_form
from unshard.converters.hf_model import HfModel
from unshard.converters.quant.scheme import Matrix, Scheme
from unshard.converters.request import Request
from unshard.converters.tensors.lazy import Tensors


@dataclass
class _Candidates:
    """A model's projections, with the stacks of experts that a scheme cannot take whole apart."""

    tensors: Tensors
    links: dict[str, Link] = field(default_factory=dict)
    stack_of: dict[str, str] = field(default_factory=dict)
    """For each matrix that was taken out of a stack: the stack's name."""


def module_of(name: str) -> str:
    """Return the module that holds a tensor."""
    return name.rpartition(".")[0]


def choose(scheme: Scheme, model: HfModel, request: Request) -> tuple[Tensors, dict[str, Matrix]]:
    """Return the model's tensors, with quantised experts one by one, and the matrices to encode."""
    found = _candidates(scheme, model)
    reasons: list[str] = []
    if request.quantize != "config":
        given = request.for_servers
        for_servers = model.findings.allow_mismatch if given is None else given
        chosen = _for_preset(scheme, model, found, for_servers, reasons)
    else:
        chosen = _as_published(scheme, model, found)
    if not chosen:
        way_out = reasons or ["Check the config, or leave out --quantize."]
        raise UnshardError(" ".join([f"{scheme} takes none of this model's matrices.", *way_out]))
    model.findings.notes += reasons
    tensors = _with_experts_apart(model.tensors, found, chosen)
    fused = {name: names for _, names in fusions(tensors) for name in names}
    matrices = {
        name: Matrix(
            name=name,
            tensor=tensor,
            is_expert=name in found.links and found.links[name].expert is not None,
            fused={each: tensors[each] for each in fused.get(name, [name]) if each in chosen},
            errors=model.findings.rounding,
        )
        for name, tensor in tensors.items()
        if name in chosen
    }
    return tensors, matrices


def _require_loadable_stacks(scheme: Scheme, found: _Candidates, chosen: set[str]) -> None:
    for name in sorted(name for name in chosen if len(found.tensors[name].shape) != 2):
        if scheme.takes_stack(name) or name in scheme.published:
            continue
        other = "config, with a quantised release as --hf-config"
        if any(map(is_interleaved, found.links.values())):
            other = "mxfp4"
        elif name.endswith(".weight"):
            other = "fp8"
        raise UnshardError(
            f"{name} is a stack of experts, which loaders do not take in {scheme}. Use --quantize "
            f"{other}."
        )


def fusions(names: Iterable[str]) -> Iterator[tuple[servers.Fusion, list[str]]]:
    """Yield each set of weights that servers join into one matrix."""
    children: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if name.endswith(".weight"):
            parent, _, child = module_of(name).rpartition(".")
            children[parent].add(child)
    for parent, left in children.items():
        for fusion in servers.FUSIONS:
            if fusion.parts[0] in left:
                parts = [part for part in fusion.parts if part in left]
                left.difference_update(parts)
                yield fusion, [f"{parent}.{part}.weight" for part in parts]


def _candidates(scheme: Scheme, model: HfModel) -> _Candidates:
    if model.spec is None:
        raise UnshardError(
            f"{class_of(model.config) or 'the model'} is not a registered architecture, so nothing "
            "says which of its matrices may be quantised. Give a --spec, or leave out --quantize."
        )
    spec = in_form(model.spec, form_of(model.link_table.spec)) if model.link_table else model.spec
    by_name = defaultdict(list)
    for link in spec.model_copy(update={"parts": ()}).links(model.config):  # No towers.
        if is_projection(link) and link.hf in model.tensors:
            by_name[link.hf].append(link)
    found = _Candidates(dict(model.tensors))
    for name, links in by_name.items():
        whole = links[0].slot is None or scheme.takes_stack(name) or name in scheme.published
        if whole or not _comes_apart(name, by_name):
            found.links[name] = links[0]
            continue
        experts = model.tensors[name].unstack()
        for link in links:
            own, expert = name_apart(link), experts[link.slot or 0]
            matrix = expert.transposed() if link.transposed else expert
            found.tensors[own] = matrix.take(0, link.put)
            found.links[own], found.stack_of[own] = link, name
    return found


def _comes_apart(name: str, by_name: dict[str, list[Link]]) -> bool:
    """Return whether servers take the experts of a stack's module one by one."""
    stacks = [by_name.get(f"{module_of(name)}.{stack}") for stack in servers.STACKS]
    return all(links and links[0].put.step == 1 for links in stacks)


def _with_experts_apart(tensors: Tensors, found: _Candidates, chosen: set[str]) -> Tensors:
    """Put the experts' own matrices in place of the stacks, in each module with a chosen one."""
    modules = {module_of(stack) for own, stack in found.stack_of.items() if own in chosen}
    apart: dict[str, Tensors] = defaultdict(dict)
    for own, stack in found.stack_of.items():
        if module_of(stack) in modules:
            apart[stack][own] = found.tensors[own]
    made: Tensors = {}
    for name, tensor in tensors.items():
        made |= apart.get(name) or {name: tensor}
    return made


def _as_published(scheme: Scheme, model: HfModel, found: _Candidates) -> set[str]:
    """Where the published model has a matrix, it decides. Elsewhere the config's lists do."""
    chosen = {name for name, _ in scheme.groups(scheme.published) if name in found.tensors}
    for name in found.links.keys() - chosen:
        if name not in scheme.published and found.stack_of.get(name) not in scheme.published:
            modules = {module_of(name), module_of(model.names.in_memory(name))}
            if not any(map(scheme.leaves, modules)):
                chosen.add(name)
    _require_loadable_stacks(scheme, found, chosen)
    return chosen


def _for_preset(
    scheme: Scheme, model: HfModel, found: _Candidates, for_servers: bool, reasons: list[str]
) -> set[str]:
    """Take the scheme's own choice, less what a loader would get wrong. Add why to `reasons`."""
    chosen = set(scheme.preferred(found.links))
    _require_loadable_stacks(scheme, found, chosen)
    plain: dict[str, set[str]] = defaultdict(set)
    unread = (
        transformers.has_class(class_of(model.config)) and not scheme.transformers_reads_stacks()
    )
    if unread and not for_servers:
        why = (
            f"transformers cannot load this family's experts in {scheme}. For vLLM and SGLang, "
            "which can, give --allow-mismatch (allow_mismatch=True in Python)"
        )
        plain[why] = {name for name in chosen if found.links[name].slot is not None}
    joined = [names for _, names in fusions(found.tensors)]
    alone = chosen.difference(*joined)
    for names in (*joined, *([name] for name in alone)):
        if not chosen.issuperset(names):
            chosen.difference_update(names)
        elif fault := scheme.misread([found.tensors[name].shape for name in names]):
            plain[fault].update(names)
    for why, faulty in plain.items():
        if left := _with_other_experts(faulty, found) & chosen:
            chosen -= left
            reasons.append(f"{listing(sorted(left), 1)} must stay plain, because {why}.")
    return chosen


def _with_other_experts(names: Collection[str], found: _Candidates) -> set[str]:
    """Add all the routed experts of a layer to any one of them, since they load as one module."""
    layer_of = {name: link.layer for name, link in found.links.items() if link.expert is not None}
    layers = {layer_of[name] for name in names if name in layer_of}
    return {*names, *(name for name, layer in layer_of.items() if layer in layers)}
