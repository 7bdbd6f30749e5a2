"""From what each Megatron rank holds to whole tensors. Rank files and live models both use it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.arch.megatron.modules import EXPERT, MTP, first_expert
from unshard.arch.names.adapters import factor_of
from unshard.converters.findings import Findings, about
from unshard.converters.gather.cuts import Joiner, is_value_head
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.split_experts import one_by_one
from unshard.converters.sources.catalogue import Catalogue, ModelChunk, Replica
from unshard.converters.tensors.lazy import LazyTensor

Stage = tuple[int, int]
Held = dict[tuple[str, Stage], list[tuple[ModelChunk, LazyTensor]]]


def join_ranks(stored: Catalogue, layout: ProducerSpec, findings: Findings) -> Catalogue:
    """The catalogue's `layout` holds the parallel sizes that are known; chunks show the rest."""
    chunks, stated = _with_axes_told_apart(stored, layout), stored.layout
    sizes = {
        axis: stated.get(axis) or 1 + max(getattr(chunk, axis) for chunk in chunks)
        for axis in ("tp", "pp", "vpp", "ep")
    }
    _check_grid(chunks, sizes)
    layers = _layers(chunks, layout)
    _check_order(chunks, layers, layout)
    shifts = {stack: _shifts(stack, found, layout, sizes["pp"]) for stack, found in layers.items()}
    held: Held = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.stage):
        starts = {stack: found[chunk.stage] for stack, found in shifts.items()}
        for name, tensor in _global_names(chunk, starts, layout, sizes["ep"]):
            held[name, chunk.stage].append((chunk, tensor))
    if any(EXPERT.fullmatch(name) for name, _ in held):
        etp = _ranks_by_shape(held, layout, experts=True)
        sizes["etp"] = stated.get("etp") or (etp if etp and sizes["tp"] % etp == 0 else sizes["tp"])
    if "tp" not in stated and (needed := _ranks_by_shape(held, layout, False)) > sizes["tp"]:
        findings.problems.append(
            f"by the config, the shards are those of {needed} TP ranks, but "
            f"mp_rank_{sizes['tp']:02d} has no file. Copy every mp_rank folder, or correct the "
            "config."
        )
    whole = replace(stored, tensors={}, chunks=[], layout=sizes, replicas=list(stored.replicas))
    _join(held, whole, layout, "etp" in stated, findings)
    return whole


def _join(
    held: Held, whole: Catalogue, layout: ProducerSpec, etp_known: bool, findings: Findings
) -> None:
    joiner, sizes = Joiner(whole.replicas), whole.layout
    uses = Counter(link.megatron for link in layout.sample)
    firsts = {name: found[0][1] for (name, _), found in held.items()}
    factors = {name: factor for name in firsts if (factor := factor_of(name, megatron=True))}
    ranks = {f[::2]: firsts[name].shape[-1:] for name, f in factors.items() if f.side == "B"}
    for (name, _), found in held.items():
        expert = EXPERT.fullmatch(name)
        size, by_rank = sizes["etp" if expert else "tp"], dict[int, LazyTensor]()
        for chunk, tensor in found:
            index = chunk.etp if expert and chunk.etp is not None else chunk.tp % size
            if (kept := by_rank.setdefault(index, tensor)) is not tensor:
                guessed = size != sizes["tp"] and not etp_known
                whole.replicas.append(Replica(name, kept, tensor, guessed))
        with findings.problems.noted(name):
            if absent := set(range(size)) - set(by_rank):
                raise UnshardError(f"TP rank {spans(absent)} lacks it. A rank's file is missing.")
            shards = [by_rank[index] for index in range(size)]
            if factor := factors.get(name):
                base, rank = layout.link(f"{factor.module}.weight"), ranks.get(factor[::2]) or (0,)
                tensor = joiner.factor(name, shards, factor, base, rank[0])
            elif name == layout.roles.get("lm_head") and _is_value_head(shards, firsts, layout):
                tensor = joiner.copies(name, shards, inferred=True)
            else:
                tensor = joiner.weight(
                    name, shards, layout.link(name), uses[first_expert(name)] > 1
                )
            if (kept := whole.tensors.setdefault(name, tensor)) is not tensor:
                whole.replicas.append(Replica(name, kept, tensor))
    if joiner.assumed:
        findings.assume(
            f"The spec declares no cut for {listing(joiner.assumed, 2)}, so the TP ranks' rows "
            "are joined in rank order. If that is right, say so with `cut: column`."
        )


def _is_value_head(
    shards: list[LazyTensor], firsts: dict[str, LazyTensor], layout: ProducerSpec
) -> bool:
    embedding = firsts.get(layout.roles.get("embedding", ""))
    vocab = layout.links[layout.roles["lm_head"]].megatron_shape[0]
    share = embedding.shape[0] if embedding and embedding.shape else vocab // len(shards)
    return is_value_head((shards[0].shape or (0,))[0], share, len(shards))


def _with_axes_told_apart(stored: Catalogue, layout: ProducerSpec) -> list[ModelChunk]:
    """`mp_rank_00_001` names a pipeline stage, or an expert rank if one stage has every layer."""
    if stored.pp_may_be_ep and layout.experts:
        first = _layers([chunk for chunk in stored.chunks if not chunk.pp], layout)
        counts = {stack: sum(map(len, found.values())) for stack, found in first.items()}
        whole = (counts[stack] in (0, wanted) for stack, wanted in layout.stacks.items())
        if any(counts.values()) and all(whole):
            return [replace(chunk, pp=0, ep=chunk.pp) for chunk in stored.chunks]
    return stored.chunks


def _check_grid(chunks: Sequence[ModelChunk], sizes: dict[str, int]) -> None:
    if beyond := [axis for axis in sizes if any(getattr(c, axis) >= sizes[axis] for c in chunks)]:
        raise UnshardError(
            f"there are more {beyond[0].upper()} ranks than the run's own arguments say "
            f"({sizes[beyond[0]]}). Remove the rank folders of other saves."
        )
    present = {(chunk.tp, chunk.pp) for chunk in chunks}
    grid = ((tp, pp) for pp in range(sizes["pp"]) for tp in range(sizes["tp"]))
    if absent := [f"TP {tp} of stage {pp}" for tp, pp in grid if (tp, pp) not in present]:
        raise UnshardError(f"rank files are missing: {listing(absent)}. Copy every mp_rank folder.")


def _layers(chunks: Sequence[ModelChunk], layout: ProducerSpec) -> dict[str, dict[Stage, set[int]]]:
    """The numbers of the layers that each stage holds of each stack."""
    names: dict[Stage, set[str]] = defaultdict(set)
    for chunk in chunks:
        names[chunk.stage].update(chunk.tensors)
    found = {stack: {stage: set[int]() for stage in sorted(names)} for stack in layout.stacks}
    for stage, own in names.items():
        for stack, number, _ in filter(None, map(layout.in_stack, own)):
            if number is not None:
                found[stack][stage].add(number)
    return found


def _check_order(
    chunks: Sequence[ModelChunk], layers: dict[str, dict[Stage, set[int]]], layout: ProducerSpec
) -> None:
    norms = [
        n for n, link in layout.links.items() if link.norm_offset is not None and not link.layer
    ]
    embedded = [c.stage for c in chunks if layout.roles.get("embedding") in c.tensors]
    normed = [c.stage for c in chunks if any(name in c.tensors for name in norms)]
    stacks = (found for stack, found in layers.items() if not stack.endswith(MTP))
    last = max((stage for found in stacks for stage in found if found[stage]), default=(0, 0))
    if (embedded and min(embedded) > min(c.stage for c in chunks)) or max(normed or [last]) < last:
        raise UnshardError(
            "the pipeline stages are out of order: the first must hold the embedding, and the "
            "last the final norm. Give the rank folders their own names back."
        )


def _shifts(
    stack: str, held: dict[Stage, set[int]], layout: ProducerSpec, pp: int
) -> dict[Stage, int]:
    """What to add to each stage's layer numbers."""
    shifts, total, wanted = {}, 0, layout.stacks[stack]
    for stage, layers in held.items():
        # Some trainers number layers across stages, and a tower may be whole on each.
        shifts[stage] = 0 if min(layers, default=0) or len(layers) == wanted else total
        total = shifts[stage] + max(layers) + 1 if layers else total
    # Layers are numbered by counting, so a wrong total puts every later one in doubt.
    if pp > 1 and total not in (0, wanted):
        raise UnshardError(
            f"the pipeline stages hold {total} layers, but the config's num_hidden_layers makes "
            f"{wanted}. A stage is missing (verl 0.7 saves only the first virtual stage's "
            "adapters), or the config is another model's."
        )
    return shifts


def _global_names(
    chunk: ModelChunk, shifts: dict[str, int], layout: ProducerSpec, ep_size: int
) -> Iterator[tuple[str, LazyTensor]]:
    parts: list[tuple[str, LazyTensor]] = []
    for raw, tensor in chunk.tensors.items():
        name, (stack, number, rest) = raw, layout.in_stack(raw) or ("", None, "")
        if number is not None:
            name = f"{stack}.{number + shifts[stack]}.{rest}"
        with about(raw):
            parts += one_by_one(name, tensor, layout, layout.experts // ep_size)
    experts = [EXPERT.fullmatch(name) for name, _ in parts]
    count = 1 + max((int(expert[2]) for expert in experts if expert), default=0)
    for (name, tensor), expert in zip(parts, experts):
        if expert and chunk.ep:
            name = f"{expert[1]}.{chunk.ep * count + int(expert[2])}.{expert[3]}"
        yield name, tensor


def _ranks_by_shape(held: Held, layout: ProducerSpec, experts: bool) -> int:
    """How many ranks share a matrix, judged by its shard's size; 0 if none tells."""
    for (name, _), found in held.items():
        factor, shape = factor_of(name, megatron=True), found[0][1].shape
        link = layout.link(f"{factor.module}.weight" if factor else name)
        if not link or not link.cut or link.cut.axis != 1 or (factor and factor.side != "A"):
            continue
        if (link.expert is not None) == experts and len(shape) == 2 and shape[1]:
            count, rest = divmod(link.megatron_shape[1], shape[1])
            return 0 if rest or not (factor or shape[0] == link.megatron_shape[0]) else count
    for (name, _), found in held.items() if experts else ():
        factor, rows = factor_of(name, megatron=True), found[0][1].shape[:1]
        link = layout.link(f"{factor.module}.weight") if factor and factor.side == "B" else None
        if factor and link and link.expert is not None and any(rows):
            return link.megatron_shape[0] // (2 if factor.part else 1) // rows[0]
    return 0
