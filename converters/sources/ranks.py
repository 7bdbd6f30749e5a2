"""From what each Megatron rank holds to whole tensors. Rank files and live models both use it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing, spans
from unshard.converters.catalogue import Catalogue, Hints, Replica
from unshard.converters.problems import about
from unshard.converters.sources import names, verl_modules
from unshard.converters.sources.tp import join_shards
from unshard.converters.tensors import LazyTensor

Stage = tuple[int, int]
_LEGACY_GROUPED = re.compile(r"(.*\bmlp\.experts)\.weight([12])", re.DOTALL)
_FIRST = names.EMBEDDING, "model.embed_tokens.weight"
LAST = "decoder.final_layernorm.weight", "model.norm.weight"


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One model chunk on one rank, with that rank's own layer and expert numbers."""

    tensors: dict[str, LazyTensor]
    """Under their canonical names."""
    tp: int = 0
    pp: int = 0
    vpp: int = 0
    ep: int = 0
    etp: int | None = None
    """Files are named by TP rank, so only a live model knows this."""

    @property
    def stage(self) -> Stage:
        return self.vpp, self.pp

    def layers(self, stack: str) -> set[int]:
        found = map(names.LAYER.fullmatch, self.tensors)
        return {int(layer[2]) for layer in found if layer and layer[1] == stack}


def merge(chunks: Sequence[Chunk], hints: Hints, stated: dict[str, int]) -> Catalogue:
    """`stated` holds the parallel sizes that are known; the rest follow from the chunks."""
    layout = {
        axis: stated.get(axis) or 1 + max(getattr(chunk, axis) for chunk in chunks)
        for axis in ("tp", "pp", "vpp", "ep")
    }
    old = any(name.startswith("model.") for chunk in chunks for name in chunk.tensors)
    _check_grid(chunks, layout)
    stacks = ("model.layers",) if old else ("decoder.layers", "mtp.layers")
    offsets = {stack: _layer_offsets(chunks, stack) for stack in stacks}
    if layout["pp"] > 1:
        _check_depth(offsets[stacks[0]][1], hints)

    held: dict[tuple[str, Stage], list[tuple[Chunk, LazyTensor]]] = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.stage):
        shifts = {stack: starts[chunk.stage] for stack, (starts, _) in offsets.items()}
        for name, tensor in _global_names(chunk, shifts, hints, layout["ep"]):
            held[name, chunk.stage].append((chunk, tensor))
    if any(names.EXPERT.fullmatch(name) for name, _ in held):
        layout["etp"] = stated.get("etp") or _expert_tp(held, hints, layout["tp"])

    catalogue = Catalogue(naming="hf" if old else "megatron", layout=layout)
    embedding = next((found[0][1] for (name, _), found in held.items() if name in _FIRST), None)
    for (name, _), found in held.items():
        expert = names.EXPERT.fullmatch(name)
        size = layout["etp" if expert else "tp"]
        shards: dict[int, LazyTensor] = {}
        for chunk, tensor in found:
            index = chunk.etp if expert and chunk.etp is not None else chunk.tp % size
            if (kept := shards.setdefault(index, tensor)) is not tensor:
                guessed = size != layout["tp"] and "etp" not in stated
                catalogue.replicas.append(Replica(name, kept, tensor, guessed))
        with catalogue.problems.noted(name):
            if absent := set(range(size)) - set(shards):
                raise UnshardError(f"TP rank {spans(absent)} lacks it. A rank's file is missing.")
            ordered = [shards[index] for index in range(size)]
            join = verl_modules.join_shards if old else join_shards
            for whole_name, whole in join(name, ordered, hints, embedding, catalogue.replicas):
                if (kept := catalogue.tensors.setdefault(whole_name, whole)) is not whole:
                    catalogue.replicas.append(Replica(whole_name, kept, whole))
    return catalogue


def _check_grid(chunks: Sequence[Chunk], layout: dict[str, int]) -> None:
    if beyond := [axis for axis in layout if any(getattr(c, axis) >= layout[axis] for c in chunks)]:
        raise UnshardError(
            f"there are more {beyond[0].upper()} ranks than the run's own arguments say "
            f"({layout[beyond[0]]}). Remove the rank folders of other saves."
        )
    present = {(chunk.tp, chunk.pp) for chunk in chunks}
    grid = ((tp, pp) for pp in range(layout["pp"]) for tp in range(layout["tp"]))
    if absent := [f"TP {tp} of stage {pp}" for tp, pp in grid if (tp, pp) not in present]:
        raise UnshardError(f"rank files are missing: {listing(absent)}. Copy every mp_rank folder.")
    first, last = min(chunk.stage for chunk in chunks), max(chunk.stage for chunk in chunks)
    embedded = [chunk.stage for chunk in chunks if any(name in chunk.tensors for name in _FIRST)]
    layered = [chunk.stage for chunk in chunks if chunk.layers("decoder.layers")]
    normed = [chunk.stage for chunk in chunks if any(name in chunk.tensors for name in LAST)]
    if (embedded and min(embedded) != first) or (normed and min(normed) < max(layered or [last])):
        raise UnshardError(
            "the pipeline stages are out of order: the first must hold the embedding, and the "
            "last the final norm. Give the rank folders their own names back."
        )


def _layer_offsets(chunks: Sequence[Chunk], stack: str) -> tuple[dict[Stage, int], int]:
    """What to add to each stage's layer numbers, and the number of layers."""
    held: dict[Stage, set[int]] = defaultdict(set)
    for chunk in chunks:
        held[chunk.stage] |= chunk.layers(stack)
    shifts, total = {}, 0
    for stage, layers in sorted(held.items()):
        # One version of verl numbered its old modules' layers across stages.
        shifts[stage] = 0 if stack == "model.layers" and min(layers, default=0) else total
        total = shifts[stage] + max(layers) + 1 if layers else total
    return shifts, total


def _check_depth(found: int, hints: Hints) -> None:
    """Layers are numbered by counting, so a wrong total puts every later one in doubt."""
    if found != (wanted := hints.scope.size("num_hidden_layers")):
        raise UnshardError(
            f"the pipeline stages hold {found} layers, but the config's num_hidden_layers is "
            f"{wanted}. A stage is missing (verl 0.7 saves only the first virtual stage's "
            "adapters), or the config is another model's."
        )


def _global_names(
    chunk: Chunk, shifts: dict[str, int], hints: Hints, ep_size: int
) -> Iterator[tuple[str, LazyTensor]]:
    local = hints.experts // ep_size
    parts: list[tuple[str, LazyTensor]] = []
    for raw, tensor in chunk.tensors.items():
        name = raw
        if (layer := names.LAYER.fullmatch(name)) and layer[1] in shifts:
            name = f"{layer[1]}.{int(layer[2]) + shifts[layer[1]]}.{layer[3]}"
        if legacy := _LEGACY_GROUPED.fullmatch(name):
            with about(raw):
                parts += _legacy_experts(legacy[1], legacy[2], tensor, hints, local)
        else:
            parts += names.per_expert(name, tensor, local)
    experts = [names.EXPERT.fullmatch(name) for name, _ in parts]
    count = 1 + max((int(expert[2]) for expert in experts if expert), default=0)
    for (name, tensor), expert in zip(parts, experts):
        if expert:
            name = f"{expert[1]}.{chunk.ep * count + int(expert[2])}.{expert[3]}"
        yield name, tensor


def _legacy_experts(
    module: str, which: str, tensor: LazyTensor, hints: Hints, count: int
) -> Iterator[tuple[str, LazyTensor]]:
    """GroupedMLP's two matrices are really `[experts, in, out]`."""
    hidden, size = hints.scope.size("hidden_size"), tensor.nbytes // tensor.dtype.size
    if not count or size % (count * hidden):
        raise UnshardError(
            f"it does not hold the {count} experts that the config implies for each of these "
            "ranks. The last expert-parallel ranks' files may be missing."
        )
    width = size // (count * hidden)
    shape = (count, hidden, width) if which == "1" else (count, width, hidden)
    for expert, matrix in enumerate(tensor.reshaped(shape).unstack()):
        yield f"{module}.{expert}.linear_fc{which}.weight", matrix.transposed()


def _expert_tp(
    held: dict[tuple[str, Stage], list[tuple[Chunk, LazyTensor]]], hints: Hints, tp: int
) -> int:
    """How many ranks share one expert, judged by the rows of a shard."""
    for (name, _), found in held.items():
        base = re.sub(r"\.adapter\.(adapter_\w+\.)?linear_out\.", ".", name)
        rows = found[0][1].shape[:1]
        cut_by_rows = names.EXPERT.fullmatch(name) and (base.endswith("fc1.weight") or base != name)
        if cut_by_rows and hints.shape(base) and rows and rows[0]:
            size = hints.shape(base)[0] // (2 if ".adapter_" in name else 1) // rows[0]
            return size if size and tp % size == 0 else tp
    return tp
