"""One source's tensors under HF's names, each checked against what the spec and config imply."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from unshard.arch import Link, Part, Spec
from unshard.arch.errors import listing, spans
from unshard.arch.language import linking
from unshard.arch.language.experts import name_apart
from unshard.arch.language.spec import HeadKind
from unshard.arch.megatron.modules import is_bookkeeping
from unshard.converters.configs.hf_config import Config
from unshard.converters.findings import Problems
from unshard.converters.gather.gatherer import Contents, is_quantised
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors, concat, stack

PADDED = "embedding", "lm_head"
_SHOWN = 6


def link_table_of(source: Contents, spec: Spec, config: Config, head: HeadKind) -> LinkTable:
    spec = source.layout.spec if source.layout else spec
    links = spec.links(config | {"num_labels": len(config.get("id2label") or ())}, head)
    if not source.layout:
        shapes = {name: tensor.shape for name, tensor in source.body.items()}
        return LinkTable(spec, [*links, *whole_links(spec, config, shapes)], {})
    shapes = {f"{m}.weight": (*f["B"].shape[:1], *f["A"].shape[1:]) for m, f in _plain(source)}
    shapes |= {name: tensor.shape for name, tensor in source.body.items()}
    for name, shape in shapes.items():
        if name not in source.layout.links and (part := source.layout.part_of(name)):
            hf = source.hub.on_hub(part.hf + name.removeprefix(part.megatron))
            links.append(part.link(name, hf, shape))
    return LinkTable(spec, links, source.catalogue.settings)


def _plain(source: Contents) -> Iterator[tuple[str, Tensors]]:
    return ((module, f) for module, f in source.factors.items() if {"A", "B"} <= f.keys())


def whole_links(spec: Spec, config: Config, shapes: Mapping[str, Shape]) -> Iterator[Link]:
    """For the HF tensors in parts that have no spec."""
    for part in linking.whole_parts(spec, config):
        for name in _in_part(part, shapes):
            megatron = part.megatron + name.removeprefix(part.hf)
            yield part.link(megatron, name, shapes[name])


def _in_part(part: Part, names: Collection[str]) -> list[str]:
    return [name for name in names if f"{name}.".startswith(f"{part.hf}.")]


def hf_tensors(
    source: Contents, heads: Tensors, link_table: LinkTable, config: Config, problems: Problems
) -> tuple[Tensors, set[str]]:
    """The HF tensors that can be made, and the names of all that are there, even if faulty."""
    megatron, spec = source.layout is not None, link_table.spec
    side = link_table.by_megatron if megatron else link_table.by_hf
    tensors = dict(source.body) if megatron else _as_linked(source.body, link_table)
    for role, link in link_table.roles.items():
        if role in heads:
            tensors[link.megatron if megatron else link.hf] = heads[role]
    copies, globs = linking.mtp_copies(spec, config), spec.hf_only + spec.language.hf_only
    beside = {
        n: t
        for n, t in tensors.items()
        if n in copies or (n not in side and any(fnmatchcase(n, glob) for glob in globs))
    }
    if unknown := [name for name in tensors if name not in side and name not in beside]:
        way_out = "Check the architecture and the config."
        if is_quantised(tensors):
            way_out = "It looks quantised, and its config has no quantization_config."
        problems.append(
            f"the checkpoint holds {listing(unknown)}, which a {spec.name} model with this config "
            f"does not have. {way_out}"
        )
    fitting, faults = {}, []
    for name, tensor in tensors.items():
        if name in side:
            link = side[name][0]
            shape = link.megatron_shape if megatron else link.hf_shape
            if not megatron and link.padded and tensor.shape[:1] >= link.megatron_shape[:1]:
                shape = tensor.shape[0], *shape[1:]
            if megatron and link.role in PADDED and tensor.shape[:1] > shape[:1]:
                tensor = tensor.take(0, range(shape[0]))
            if fault := _fault(name, tensor, shape):
                faults.append(fault)
            else:
                fitting[name] = tensor
    problems += faults[:_SHOWN]
    if len(faults) > _SHOWN:
        problems.append(f"{len(faults) - _SHOWN} more tensors do not fit the config.")
    if not megatron:
        return fitting | beside, set(tensors)
    source.catalogue.replicas += link_table.repeats(fitting)
    present = {link.hf for name in tensors for link in side.get(name, ())}
    return link_table.to_hf(fitting, problems), present


def _fault(name: str, tensor: LazyTensor, shape: Shape) -> str | None:
    if len(tensor.shape) > 1 and tensor.dtype.size == 1 and tensor.dtype.name != "bool":
        return f"{name} is quantised ({tensor.dtype}). Use the unquantised weights."
    if tensor.shape != shape:
        return (
            f"{name} is {list(tensor.shape)}, but the config implies {list(shape)}. Check that "
            "the config is this model's, and that no rank's file is missing."
        )
    return None


def _as_linked(stored: Tensors, link_table: LinkTable) -> Tensors:
    """Experts may be stacked where the spec has them one by one, or the other way round."""
    tensors = {n: t for n, t in stored.items() if n in link_table.by_hf or not is_bookkeeping(n)}
    fused: dict[str, list[Link]] = defaultdict(list)
    for link in link_table.links:
        if link.loaded_as and link.loaded_as[0] in tensors:
            fused[link.loaded_as[0]].append(link)
    for name, links in fused.items():
        if links[0].expert is None:
            # Blocks of rows, which transformers joins in the order that Megatron has them.
            if tensors[name].shape == links[0].megatron_shape:
                whole = tensors.pop(name)
                tensors |= {link.hf: whole.take(0, link.take[0]) for link in links}
            continue
        count = 1 + max(link.expert or 0 for link in links)
        (rows, columns), shares = links[0].hf_shape, len(links) // count
        if tensors[name].shape == (count, shares * rows, columns):
            experts = tensors.pop(name).unstack()
            for link in links:
                start = link.loaded_as[1] * rows if link.loaded_as else 0
                tensors[link.hf] = experts[link.expert or 0].take(0, range(start, start + rows))
    for name, links in link_table.by_hf.items():
        if name not in tensors and links[0].expert is not None and links[0].slot is not None:
            _stack_experts(tensors, name, links)
    return tensors


def _stack_experts(tensors: Tensors, name: str, links: list[Link]) -> None:
    apart = list(map(name_apart, links))
    if all(own in tensors for own in apart) and all(link.put.step == 1 for link in links):
        slots = defaultdict(list)
        for link, own in zip(links, apart):
            slots[link.slot].append(tensors.pop(own))
        matrices = map(concat, slots.values())
        tensors[name] = stack([m.transposed() if links[0].transposed else m for m in matrices])


def part_gaps(spec: Spec, config: Config, names: Collection[str]) -> Iterator[str]:
    """All that can be proven of a part with no spec: that it is there, with all its layers."""
    for part in linking.whole_parts(spec, config):
        if not (own := _in_part(part, names)):
            yield (
                f"the checkpoint lacks the model's {part.name} ({part.hf}). If the run froze it "
                "and did not save it, take it from the base model with --base."
            )
        scope = spec.own_scope(config)
        for layers, count in part.depth.items() if own else ():
            held: dict[str, set[str]] = defaultdict(set)
            for name in own:
                if found := re.search(rf"(?<![^.]){re.escape(layers)}\.(\d+)\.(.+)", name):
                    held[found[1]].add(found[2])
            wanted = set().union(*held.values())
            if faulty := [
                n for n in range(scope.size(count, 1 << 11)) if held[str(n)] != wanted or not wanted
            ]:
                yield (
                    f"{part.hf}.{layers} lacks tensors of layers {spans(faulty)}. Check the config."
                )


def missing(links: Collection[Link], megatron: bool, way_out: str) -> Iterator[str]:
    """Names what these links lack; experts by their numbers."""
    experts: dict[int, set[int]] = defaultdict(set)
    for link in links:
        if link.expert is not None and link.layer:
            experts[link.layer.number].add(link.expert)
    layers = defaultdict(list)
    for layer_number, numbers in experts.items():
        layers[spans(numbers)].append(layer_number)
    names = dict.fromkeys(link.megatron if megatron else link.hf for link in links)
    if any(link.expert is None or not link.layer for link in links):
        yield f"the checkpoint lacks {listing(names, 6)}, which the config implies. {way_out}"
        return
    for absent, where in list(layers.items())[:_SHOWN]:
        yield (
            f"experts {absent} are missing from layers {spans(where)} ({listing(names, 1)}). "
            "Copy every expert-parallel rank's files; verl before 0.4.1 saved only some of them."
        )
