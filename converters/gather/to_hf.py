"""Put one source's tensors under Hugging Face's names, and check each against the spec."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from unshard.arch import Link, Part, Spec
from unshard.arch.errors import listing, spans
from unshard.arch.language import linking
from unshard.arch.language.experts import name_apart
from unshard.arch.language.expr import MOST_LAYERS
from unshard.arch.language.spec import HeadKind
from unshard.arch.megatron.modules import is_bookkeeping
from unshard.converters.configs.hf_config import Config
from unshard.converters.findings import Problems
from unshard.converters.gather.gatherer import Contents, is_quantised
from unshard.converters.gather.hf_forms import in_form, optional_tensors
from unshard.converters.gather.link_table import LinkTable
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors, concat, stack

PADDED = "embedding", "lm_head"
"""The roles of the tensors that Megatron gives more rows than the vocabulary has tokens."""
_SHOWN = 6


def link_table_of(source: Contents, spec: Spec, config: Config, head: HeadKind) -> LinkTable:
    """Return the links of the model that a source holds, as its producer built that model."""
    producer_spec = source.producer_spec
    shapes = {name: tensor.shape for name, tensor in source.body.items()}
    if not producer_spec:
        return link_table_for_hf(in_form(spec, source.hf_form), config, head, shapes)
    spec = in_form(producer_spec.spec, source.hf_form)
    links = _spec_links(spec, config, head)
    # A tower with no spec has whatever tensors are stored, or are adapted by a stored adapter.
    for name, shape in (_adapted_shapes(source) | shapes).items():
        if name not in producer_spec.links and (part := producer_spec.part_of(name)):
            hf = source.hf_names.on_hub(part.hf + name.removeprefix(part.megatron))
            links.append(part.link(name, hf, shape))
    return LinkTable(spec, links, source.catalogue.settings)


def link_table_for_hf(
    spec: Spec, config: Config, head: HeadKind, shapes: Mapping[str, Shape]
) -> LinkTable:
    """Return the links of an HF model. `shapes` give the tensors of the towers with no spec."""
    links = _spec_links(spec, config, head)
    for part in linking.whole_parts(spec, config):
        for name in _in_part(part, shapes):
            megatron = part.megatron + name.removeprefix(part.hf)
            links.append(part.link(megatron, name, shapes[name]))
    return LinkTable(spec, links, {})


def _spec_links(spec: Spec, config: Config, head: HeadKind) -> list[Link]:
    return spec.links(config | {"num_labels": len(config.get("id2label") or ())}, head)


def _adapted_shapes(source: Contents) -> dict[str, Shape]:
    """Return the shape of each adapted weight, as its LoRA factors show it."""
    return {
        f"{module}.weight": (*factors["B"].shape[:1], *factors["A"].shape[1:])
        for module, factors in source.factors.items()
        if "A" in factors and "B" in factors
    }


def _in_part(part: Part, names: Collection[str]) -> list[str]:
    prefix = f"{part.hf}."
    return [name for name in names if name == part.hf or name.startswith(prefix)]


def hf_tensors(
    source: Contents, heads: Tensors, link_table: LinkTable, config: Config, problems: Problems
) -> tuple[Tensors, set[str]]:
    """Return the HF tensors that a source's body and `heads` make.

    The second result names every HF tensor that the source has a tensor for, even a faulty one.
    """
    if source.producer_spec:
        return _from_megatron(source, heads, link_table, problems)
    tensors = as_linked(source.body, link_table)
    tensors |= {link.hf: heads[role] for role, link in link_table.roles.items() if role in heads}
    spec = link_table.spec
    copies, globs = linking.mtp_copies(spec, config), spec.hf_only + spec.language.hf_only
    hf_only = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in link_table.by_hf
        if name in copies or any(fnmatchcase(name, glob) for glob in globs)
    }
    linked = {name: tensor for name, tensor in tensors.items() if name not in hf_only}
    if unknown := linked.keys() - link_table.by_hf.keys():
        # A base may have tensors that nothing reads, and that the checkpoint's form lacks.
        for name in unknown & optional_tensors(spec, config):
            del linked[name]
    shapes = {n: _hf_shape(links[0], linked.get(n)) for n, links in link_table.by_hf.items()}
    return _fitting(linked, shapes, spec, problems) | hf_only, set(tensors)


def _hf_shape(link: Link, stored: LazyTensor | None) -> Shape:
    """Return the shape that an HF tensor must have. A padded tensor may have any padding."""
    if link.padded and stored and stored.shape[:1] >= link.megatron_shape[:1]:
        return stored.shape[0], *link.hf_shape[1:]
    return link.hf_shape


def _from_megatron(
    source: Contents, heads: Tensors, link_table: LinkTable, problems: Problems
) -> tuple[Tensors, set[str]]:
    tensors = dict(source.body)
    for role, link in link_table.roles.items():
        if role in heads:
            tensors[link.megatron] = heads[role]
        tensor, vocab_size = tensors.get(link.megatron), link.megatron_shape[0]
        if role in PADDED and tensor and tensor.shape and tensor.shape[0] > vocab_size:
            tensors[link.megatron] = tensor.take(0, range(vocab_size))
    shapes = {name: links[0].megatron_shape for name, links in link_table.by_megatron.items()}
    fitting = _fitting(tensors, shapes, link_table.spec, problems)
    source.catalogue.replicas += link_table.repeats(fitting)
    present = {link.hf for name in tensors for link in link_table.by_megatron.get(name, ())}
    return link_table.to_hf(fitting, problems), present


def _fitting(
    tensors: Tensors, shapes: Mapping[str, Shape], spec: Spec, problems: Problems
) -> Tensors:
    """Return the tensors that have the name and the shape of one in `shapes`. Report the others."""
    if unknown := [name for name in tensors if name not in shapes]:
        way_out = "Check the architecture and the config."
        if is_quantised(tensors):
            way_out = "It looks quantised, and its config has no quantization_config."
        problems.append(
            f"the checkpoint holds {listing(unknown)}, which a {spec.name} model with this config "
            f"does not have. {way_out}"
        )
    fitting, faults = {}, []
    for name, tensor in tensors.items():
        if name not in shapes:
            continue
        if fault := _fault(name, tensor, shapes[name]):
            faults.append(fault)
        else:
            fitting[name] = tensor
    problems += faults[:_SHOWN]
    if len(faults) > _SHOWN:
        problems.append(f"{len(faults) - _SHOWN} more tensors do not fit the config.")
    return fitting


def _fault(name: str, tensor: LazyTensor, shape: Shape) -> str | None:
    if len(tensor.shape) > 1 and tensor.dtype.size == 1 and tensor.dtype.name != "bool":
        return f"{name} is quantised ({tensor.dtype}). Use the unquantised weights."
    if tensor.shape != shape:
        return (
            f"{name} is {list(tensor.shape)}, but the config implies {list(shape)}. Check that "
            "the config is this model's, and that no rank's file is missing."
        )
    return None


def as_linked(stored: Tensors, link_table: LinkTable) -> Tensors:
    """Return HF tensors with their experts stacked or apart, whichever the links have.

    The buffers that a model computes, such as rotary frequencies, are left out.
    """
    tensors = {n: t for n, t in stored.items() if n in link_table.by_hf or not is_bookkeeping(n)}
    by_stack: dict[str, list[Link]] = defaultdict(list)
    for link in link_table.links:
        if link.loaded_as and link.loaded_as[0] in tensors:
            by_stack[link.loaded_as[0]].append(link)
    for name, links in by_stack.items():
        split = _split_row_blocks if links[0].expert is None else _split_experts
        split(tensors, name, links)
    for name, links in link_table.by_hf.items():
        if name not in tensors and links[0].expert is not None and links[0].slot is not None:
            _stack_experts(tensors, name, links)
    return tensors


def _split_row_blocks(tensors: Tensors, name: str, links: list[Link]) -> None:
    """Replace the tensor `name` by its blocks of rows, which transformers joins on loading."""
    if tensors[name].shape == links[0].megatron_shape:
        whole = tensors.pop(name)
        tensors |= {link.hf: whole.take(0, link.take[0]) for link in links}


def _split_experts(tensors: Tensors, name: str, links: list[Link]) -> None:
    """Replace the stack `name` by a matrix for each link, if the stack has the right shape."""
    count = 1 + max(link.expert or 0 for link in links)
    (rows, columns), shares = links[0].hf_shape, len(links) // count
    if tensors[name].shape == (count, shares * rows, columns):
        experts = tensors.pop(name).unstack()
        for link in links:
            assert link.loaded_as is not None
            _, share, _ = link.loaded_as
            own_rows = range(share * rows, (share + 1) * rows)
            tensors[link.hf] = experts[link.expert or 0].take(0, own_rows)


def _stack_experts(tensors: Tensors, name: str, links: list[Link]) -> None:
    """Replace the experts' matrices by the stack `name`, if all of them are there."""
    apart = list(map(name_apart, links))
    if all(own in tensors for own in apart) and all(link.put.step == 1 for link in links):
        slots = defaultdict(list)
        for link, own in zip(links, apart):
            slots[link.slot].append(tensors.pop(own))
        matrices = map(concat, slots.values())
        tensors[name] = stack([m.transposed() if links[0].transposed else m for m in matrices])


def part_gaps(
    spec: Spec, config: Config, names: Collection[str], spared: Collection[str] = ()
) -> Iterator[str]:
    """Yield a message for each tower with no spec that is absent, or that lacks some layers.

    Without a spec, nothing more about a tower can be proven. A tower whose glob is among `spared`
    may be absent.
    """
    for part in linking.whole_parts(spec, config):
        own = _in_part(part, names)
        if not own and f"{part.hf}.*" in spared:
            continue
        if not own:
            yield (
                f"the checkpoint lacks the model's {part.name} ({part.hf}). If the run froze it "
                "and did not save it, take it from the base model with --base."
            )
            continue
        for layers, count in part.depth.items():
            depth = spec.own_scope(config).size(count, MOST_LAYERS)
            if faulty := _incomplete_layers(own, layers, depth):
                yield (
                    f"{part.hf}.{layers} lacks tensors of layers {spans(faulty)}. Check the config."
                )


def _incomplete_layers(names: Collection[str], layers: str, depth: int) -> list[int]:
    """Return the layers of the list `layers` that lack a tensor which another layer has."""
    held: dict[str, set[str]] = defaultdict(set)
    for name in names:
        if found := re.search(rf"(?<![^.]){re.escape(layers)}\.(\d+)\.(.+)", name):
            held[found[1]].add(found[2])
    wanted = set().union(*held.values())
    return [number for number in range(depth) if not wanted or held[str(number)] != wanted]


def missing(links: Collection[Link], megatron: bool, way_out: str) -> Iterator[str]:
    """Yield messages that say that the checkpoint lacks the tensors of these links.

    `megatron` chooses the side whose names are shown. If only experts are missing, the messages
    give their numbers.
    """
    names = dict.fromkeys(link.megatron if megatron else link.hf for link in links)
    experts: dict[int, set[int]] = defaultdict(set)
    for link in links:
        if link.expert is None or not link.layer:
            yield f"the checkpoint lacks {listing(names, 6)}, which the config implies. {way_out}"
            return
        experts[link.layer.number].add(link.expert)
    layers = defaultdict(list)
    for layer, numbers in experts.items():
        layers[spans(numbers)].append(layer)
    for absent, where in list(layers.items())[:_SHOWN]:
        yield (
            f"experts {absent} are missing from layers {spans(where)} ({listing(names, 1)}). "
            "Copy every expert-parallel rank's files; verl before 0.4.1 saved only some of them."
        )
