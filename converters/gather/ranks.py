"""Join what each Megatron rank holds into whole tensors. Rank files and live models both come here.

A rank's model chunk has local names and a share of each tensor. `join_ranks` undoes the three
kinds of parallelism in turn:

    pipeline (PP, VPP)   layer 0 of the second stage becomes, say, layer 16
    expert (EP)          expert 0 of the second rank becomes, say, expert 32
    tensor (TP, ETP)     the shards that now have the same name are joined, by `cuts.Joiner`
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.arch.megatron.modules import EXPERT, MTP
from unshard.arch.megatron.settings import glu_block, is_cut_by_expert_rank
from unshard.arch.names.adapters import factor_of
from unshard.converters.findings import Findings, about
from unshard.converters.gather.cuts import Joiner, Shards, is_value_head, without_interleaving
from unshard.converters.gather.producer_spec import ProducerSpec
from unshard.converters.gather.split_experts import one_by_one
from unshard.converters.sources.catalogue import Catalogue, ModelChunk, Replica
from unshard.converters.tensors.lazy import LazyTensor

log = logging.getLogger(__name__)
PipelineStage = tuple[int, int]
"""A chunk's place in the pipeline: its virtual stage, and then its pipeline rank."""
LayerNumbers = dict[PipelineStage, set[int]]
"""The local numbers of the layers that each stage holds of one stack."""


class Shard(NamedTuple):
    """One rank's part of a tensor, and the model chunk that holds it."""

    chunk: ModelChunk
    tensor: LazyTensor


ShardsByName = dict[tuple[str, PipelineStage], list[Shard]]
"""By the tensor's global name and its stage. Two stages may each hold a tied embedding."""


def join_ranks(stored: Catalogue, producer_spec: ProducerSpec, findings: Findings) -> Catalogue:
    """Return a catalogue that has each tensor of the ranks' chunks whole, under its global name.

    `stored.parallel_sizes` has the sizes that the run recorded. The chunks show the others.
    """
    chunks, recorded = _with_axes_told_apart(stored, producer_spec), stored.parallel_sizes
    sizes = {
        axis: recorded.get(axis) or 1 + max(getattr(chunk, axis) for chunk in chunks)
        for axis in ("tp", "pp", "vpp", "ep")
    }
    _check_every_rank_is_there(chunks, sizes)
    shards = _shards_by_global_name(chunks, producer_spec, sizes)
    if any(EXPERT.fullmatch(name) for name, _ in shards):
        shown = _ranks_by_shape(shards, producer_spec, experts=True)
        plausible = shown and sizes["tp"] % shown == 0
        sizes["etp"] = recorded.get("etp") or (shown if plausible else sizes["tp"])
    needed = _ranks_by_shape(shards, producer_spec, experts=False)
    if "tp" not in recorded and needed > sizes["tp"]:
        findings.problems.append(
            f"by the config, the shards are those of {needed} TP ranks, but "
            f"mp_rank_{sizes['tp']:02d} has no file. Copy every mp_rank folder, or correct the "
            "config."
        )
    log.debug("joining %d chunks with the parallel sizes %s", len(chunks), sizes)
    whole = replace(
        stored, tensors={}, chunks=[], parallel_sizes=sizes, replicas=list(stored.replicas)
    )
    joiner = _TensorJoiner(shards, producer_spec, stored.settings, whole.replicas)
    for (name, _), held in shards.items():
        with findings.problems.collecting(name):
            axis = _cutting_axis(name, stored.settings)
            in_order = _in_rank_order(name, held, axis, sizes, "etp" in recorded, whole.replicas)
            tensor = joiner.join(name, in_order)
            if (kept := whole.tensors.setdefault(name, tensor)) is not tensor:
                whole.replicas.append(Replica(name, kept, tensor))
    return whole


def _with_axes_told_apart(stored: Catalogue, producer_spec: ProducerSpec) -> list[ModelChunk]:
    """Decide whether the `001` of `mp_rank_00_001` is a pipeline stage or an expert rank.

    The number is an expert rank if the folders numbered 0 already hold every layer.
    """
    if stored.pp_may_be_ep and producer_spec.experts:
        first = _layer_numbers([chunk for chunk in stored.chunks if not chunk.pp], producer_spec)
        counts = {stack: sum(map(len, numbers.values())) for stack, numbers in first.items()}
        complete = (counts[stack] in (0, depth) for stack, depth in producer_spec.stacks.items())
        if any(counts.values()) and all(complete):
            return [replace(chunk, pp=0, ep=chunk.pp) for chunk in stored.chunks]
    return stored.chunks


def _check_every_rank_is_there(chunks: Sequence[ModelChunk], sizes: Mapping[str, int]) -> None:
    for axis, size in sizes.items():
        if any(getattr(chunk, axis) >= size for chunk in chunks):
            raise UnshardError(
                f"there are more {axis.upper()} ranks than the run's own arguments say ({size}). "
                "Remove the rank folders of other saves."
            )
    present = {(chunk.tp, chunk.pp) for chunk in chunks}
    grid = ((tp, pp) for pp in range(sizes["pp"]) for tp in range(sizes["tp"]))
    if absent := [f"TP {tp} of stage {pp}" for tp, pp in grid if (tp, pp) not in present]:
        raise UnshardError(f"rank files are missing: {listing(absent)}. Copy every mp_rank folder.")


def _shards_by_global_name(
    chunks: Sequence[ModelChunk], producer_spec: ProducerSpec, sizes: Mapping[str, int]
) -> ShardsByName:
    """Number the layers across the pipeline stages, and the experts across the expert ranks."""
    layers = _layer_numbers(chunks, producer_spec)
    _check_stage_order(chunks, layers, producer_spec)
    offsets = {
        stack: _layer_offsets(numbers, producer_spec.stacks[stack], sizes["pp"])
        for stack, numbers in layers.items()
    }
    shards: ShardsByName = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.stage):
        own_offsets = {stack: by_stage[chunk.stage] for stack, by_stage in offsets.items()}
        for name, tensor in _global_names(chunk, own_offsets, producer_spec, sizes["ep"]):
            shards[name, chunk.stage].append(Shard(chunk, tensor))
    return shards


def _layer_numbers(
    chunks: Sequence[ModelChunk], producer_spec: ProducerSpec
) -> dict[str, LayerNumbers]:
    """Return, for each stack, the numbers of the layers that each stage holds."""
    names: dict[PipelineStage, set[str]] = defaultdict(set)
    for chunk in chunks:
        names[chunk.stage].update(chunk.tensors)
    stages = sorted(names)
    found = {stack: {stage: set[int]() for stage in stages} for stack in producer_spec.stacks}
    for stage in stages:
        for place in map(producer_spec.in_stack, names[stage]):
            if place and place.number is not None:
                found[place.stack][stage].add(place.number)
    return found


def _check_stage_order(
    chunks: Sequence[ModelChunk], layers: Mapping[str, LayerNumbers], producer_spec: ProducerSpec
) -> None:
    """Refuse rank folders that were renamed, which would put the layers in another order."""
    final_norms = [
        name
        for name, link in producer_spec.links.items()
        if link.norm_offset is not None and not link.layer
    ]
    embedding = producer_spec.roles.get("embedding")
    with_embedding = [chunk.stage for chunk in chunks if embedding in chunk.tensors]
    with_norm = [c.stage for c in chunks if any(name in c.tensors for name in final_norms)]
    with_layers = [
        stage
        for stack, by_stage in layers.items()
        for stage, numbers in by_stage.items()
        if numbers and not stack.endswith(MTP)
    ]
    starts_late = with_embedding and min(with_embedding) > min(chunk.stage for chunk in chunks)
    ends_early = with_norm and with_layers and max(with_norm) < max(with_layers)
    if starts_late or ends_early:
        raise UnshardError(
            "the pipeline stages are out of order: the first must hold the embedding, and the "
            "last the final norm. Give the rank folders their own names back."
        )


def _layer_offsets(held: LayerNumbers, depth: int, pp_size: int) -> dict[PipelineStage, int]:
    """Return what to add to each stage's layer numbers, in a stack of `depth` layers."""
    offsets, total = {}, 0
    for stage, numbers in held.items():
        # Some trainers number the layers across stages, and a tower may be whole on each stage.
        is_global = min(numbers, default=0) > 0 or len(numbers) == depth
        offsets[stage] = 0 if is_global else total
        if numbers:
            total = offsets[stage] + max(numbers) + 1
    # Layers get their numbers by counting, so a wrong total puts every later layer in doubt.
    if pp_size > 1 and total not in (0, depth):
        raise UnshardError(
            f"the pipeline stages hold {total} layers, but the config's num_hidden_layers makes "
            f"{depth}. A stage is missing (verl 0.7 saves only the first virtual stage's "
            "adapters), or the config is another model's."
        )
    return offsets


def _global_names(
    chunk: ModelChunk, offsets: Mapping[str, int], producer_spec: ProducerSpec, ep_size: int
) -> Iterator[tuple[str, LazyTensor]]:
    """Yield a chunk's tensors under their global names, with each expert's tensors apart."""
    parts: list[tuple[str, LazyTensor]] = []
    for local, tensor in chunk.tensors.items():
        name, place = local, producer_spec.in_stack(local)
        if place and place.number is not None:
            name = f"{place.stack}.{place.number + offsets[place.stack]}.{place.rest}"
        with about(local):
            parts += one_by_one(name, tensor, producer_spec, producer_spec.experts // ep_size)
    experts = [EXPERT.fullmatch(name) for name, _ in parts]
    experts_per_rank = 1 + max((int(expert[2]) for expert in experts if expert), default=0)
    if all(factor_of(name, megatron=True) for name, _ in parts):
        # Adapters may be on only some experts, and then do not show how many a rank has.
        experts_per_rank = max(experts_per_rank, producer_spec.experts // ep_size)
    for (name, tensor), expert in zip(parts, experts):
        if expert and chunk.ep:
            module, number, rest = expert.groups()
            name = f"{module}.{chunk.ep * experts_per_rank + int(number)}.{rest}"
        yield name, tensor


def _ranks_by_shape(shards: ShardsByName, producer_spec: ProducerSpec, experts: bool) -> int:
    """Return how many ranks share a matrix, judged by a shard's size; 0 if no shard shows that.

    `experts` chooses between the experts' matrices, which ETP cuts, and the others.
    """
    by_rows = 0
    for (name, _), held in shards.items():
        link, shape = producer_spec.weight_link(name), held[0].tensor.shape
        if not link or (link.expert is not None) != experts:
            continue
        factor = factor_of(name, megatron=True)
        is_row_parallel = link.cut and link.cut.axis == 1 and (not factor or factor.side == "A")
        if is_row_parallel and len(shape) == 2 and shape[1]:
            count, remainder = divmod(link.megatron_shape[1], shape[1])
            fits = not remainder and (factor or shape[0] == link.megatron_shape[0])
            return count if fits else 0
        # A save of adapters alone may have no row-parallel matrix. Then an expert's B shows it.
        if experts and not by_rows and factor and factor.side == "B" and shape and shape[0]:
            by_rows = link.megatron_shape[0] // (2 if factor.part else 1) // shape[0]
    return by_rows


def _cutting_axis(name: str, settings: Mapping[str, Any]) -> str:
    """Return the kind of parallelism whose ranks each hold a part of the tensor."""
    if is_cut_by_expert_rank(name, settings):
        return "ep"
    return "etp" if EXPERT.fullmatch(name) else "tp"


def _in_rank_order(
    name: str,
    held: Sequence[Shard],
    axis: str,
    sizes: Mapping[str, int],
    etp_is_recorded: bool,
    replicas: list[Replica],
) -> Shards:
    """Return one shard for each rank of `axis`. A further shard of a rank is a replica."""
    size = sizes[axis]
    by_rank: dict[int, LazyTensor] = {}
    for chunk, tensor in held:
        stated = {"ep": chunk.ep, "etp": chunk.etp}.get(axis)
        rank = chunk.tp % size if stated is None else stated
        if (kept := by_rank.setdefault(rank, tensor)) is not tensor:
            inferred = axis == "etp" and size != sizes["tp"] and not etp_is_recorded
            replicas.append(Replica(name, kept, tensor, inferred))
    if absent := set(range(size)) - set(by_rank):
        kind = "EP" if axis == "ep" else "TP"
        raise UnshardError(f"{kind} rank {spans(absent)} lacks it. A rank's file is missing.")
    return [by_rank[rank] for rank in range(size)]


class _TensorJoiner:
    """Joins each kind of tensor in its own way: a weight, a LoRA factor or a value head."""

    def __init__(
        self,
        shards: ShardsByName,
        producer_spec: ProducerSpec,
        settings: Mapping[str, Any],
        replicas: list[Replica],
    ) -> None:
        self._producer_spec, self._settings = producer_spec, settings
        self._joiner = Joiner(replicas)
        self._shard_shapes = {name: held[0].tensor.shape for (name, _), held in shards.items()}
        # An adapter's rank is the number of columns of its B, which TP never cuts.
        self._lora_ranks = {
            (factor.module, factor.part): shape[-1]
            for name, shape in self._shard_shapes.items()
            if (factor := factor_of(name, megatron=True)) and factor.side == "B" and shape
        }

    def join(self, name: str, shards: Shards) -> LazyTensor:
        link, factor = self._producer_spec.weight_link(name), factor_of(name, megatron=True)
        if link and link.part in ("gate", "up") and (block := glu_block(name, self._settings)):
            if factor and factor.part:
                raise UnshardError(
                    "the run interleaves gate and up rows, so an adapter on the gate or up rows "
                    "alone has no place in HF's model. Train one adapter on the whole linear_fc1."
                )
            if not factor or factor.side != "A":
                shards = [without_interleaving(shard, block) for shard in shards]
        if factor:
            lora_rank = self._lora_ranks.get((factor.module, factor.part), 0)
            return self._joiner.join_factor(name, shards, factor, link, lora_rank)
        if link and link.role == "lm_head" and self._is_value_head(shards, link.megatron_shape[0]):
            return self._joiner.keep_first(name, shards, inferred=True)
        return self._joiner.join_weight(name, shards, link)

    def _is_value_head(self, shards: Shards, vocab_size: int) -> bool:
        embedding = self._shard_shapes.get(self._producer_spec.roles.get("embedding", ""))
        embedding_rows = embedding[0] if embedding else vocab_size // len(shards)
        head_rows = shards[0].shape[0] if shards[0].shape else 0
        return is_value_head(head_rows, embedding_rows, len(shards))
