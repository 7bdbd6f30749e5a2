"""Describe a rank's share of a Megatron model, and make a catalogue of all the ranks' shares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.modules import JOINED_MODULES, canonical, is_bookkeeping
from unshard.arch.names.adapters import factor_of
from unshard.converters.configs import run_args
from unshard.converters.live import modules
from unshard.converters.live.fp8_blocks import Blocks, codes_and_scales
from unshard.converters.live.local import Entry, Local, Place, Share, Survey, read_description
from unshard.converters.live.torch_tensors import dtype_of, is_quantised
from unshard.converters.options import LoraMode
from unshard.converters.sources.catalogue import Catalogue, ModelChunk
from unshard.converters.tensors.dtypes import DTYPES
from unshard.converters.tensors.lazy import LazyTensor, Tensors, row_major

AXES = "tp", "pp", "ep", "etp"
"""What the numbers of a Megatron rank's `Place` count."""


def local_share(chunks: list[Any], lora: LoraMode) -> Local:
    """Return this rank's share of a Megatron model, given as bare chunks."""
    position = modules.position(chunks[0])
    local = Local(
        chunks=chunks,
        is_megatron=True,
        place=tuple(position[axis][0] for axis in AXES),
        fields=modules.run_fields(chunks[0]),
        facts={
            "sizes": {axis: position[axis][1] for axis in AXES},
            "stages": len(chunks),
            "packages": modules.packages(chunks),
        },
    )
    for stage, chunk in enumerate(chunks):
        for name, parameter in modules.named_tensors(chunk):
            if is_bookkeeping(name):
                continue
            trained = parameter.requires_grad or bool(factor_of(name, megatron=True))
            alpha = None if lora == "base" else modules.adapter_alpha(chunk, name)
            for own_name, tensor in _ungrouped(name, parameter):
                number = local.number(own_name, tensor, tensor, trained or lora != "adapter")
                shape, dtype = tuple(tensor.shape), dtype_of(tensor).name
                strides = row_major(shape) if is_quantised(tensor) else tensor.stride()
                blocks = _blocks_of(own_name, tensor, local)
                entry = Entry(own_name, number, shape, strides, dtype, alpha, stage, blocks)
                local.entries.append(entry)
    return local


def _blocks_of(name: str, tensor: torch.Tensor, local: Local) -> Blocks | tuple[()]:
    """Add a parameter's FP8 blocks to the rank's tensors, if it has any, and say where they are."""
    if not (found := codes_and_scales(tensor)):
        return ()
    codes, scales, powers_of_two = found
    numbers = local.add_part(name, codes), local.add_part(name, scales)
    return Blocks(*numbers, tensor.shape[1], scales.stride(0), powers_of_two)


def _ungrouped(name: str, tensor: Any) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors inside TransformerEngine's single parameter for all experts.

    Plain values are one flat tensor of `[experts, out, in]`. Quantised ones are given one for each
    expert, under the names that the experts have without `moe_single_grouped_weight`.
    """
    if not hasattr(tensor, "split_into_quantized_tensors"):
        return [(name, tensor)]
    if tensor.quantizer is None:
        return [(name, tensor.rowwise_data.view(tensor.shape))]
    members = tensor.quantized_tensors or tensor.split_into_quantized_tensors()
    return [(f"{name}{expert}", member) for expert, member in enumerate(members)]


def settings_of(fields: Mapping[str, Any], packages: Sequence[str]) -> dict[str, Any]:
    """Return a running model's settings under megatron-core's names."""
    found = run_args.from_fields(fields, packages)
    return {name: value for name, value in found.items() if name != run_args.PRODUCER}


def survey(shares: Sequence[Share], fields: Mapping[str, Any]) -> Survey:
    """Make a catalogue of the ranks' shards. Ranks at the same place form a replica group."""
    groups: dict[Place, list[int]] = defaultdict(list)
    for rank, (place, description) in enumerate(shares):
        groups[place].append(rank)
        if description != shares[groups[place][0]][1]:
            raise _unlike(groups[place][0], rank, shares)
    read = {text: read_description(text) for text in {text for _, text in shares}}
    packages = sorted({module for _, facts in read.values() for module in facts["packages"]})
    catalogue = Catalogue(
        naming="megatron",
        parallel_sizes=read[shares[0][1]][1]["sizes"],
        settings=settings_of(fields, packages),
        producer=run_args.producer_of(packages),
    )
    found = Survey(catalogue=catalogue, shares=shares, groups=list(map(tuple, groups.values())))
    for group, (place, members) in enumerate(groups.items()):
        entries, facts = read[shares[members[0]][1]]
        stages: list[Tensors] = [{} for _ in range(facts["stages"])]
        for entry in entries:
            store, dtype = found.store(group, entry), DTYPES[entry.dtype]
            shard = LazyTensor.view(store, tuple(entry.shape), dtype, 0, tuple(entry.strides))
            stages[entry.stage].update(_unjoined(canonical(entry.name), shard, fields))
        catalogue.chunks += (
            ModelChunk(tensors=tensors, vpp=stage, **dict(zip(AXES, place)))
            for stage, tensors in enumerate(stages)
        )
    return found


def _unjoined(
    name: str, tensor: LazyTensor, fields: Mapping[str, Any]
) -> Iterator[tuple[str, LazyTensor]]:
    """Split a module that joins several into the tensors that its checkpoints have."""
    joined = next((module for module in JOINED_MODULES if f".{module}." in name), None)
    if joined is None:
        yield name, tensor
        return
    factor, start = factor_of(name, megatron=True), 0
    sizes = {part: sum(fields[f] for f in terms) for part, terms in JOINED_MODULES[joined].items()}
    for part, size in sizes.items():
        # Each rank has its share of every part. An adapter's A serves all the parts.
        stop = start + size * tensor.shape[0] // sum(sizes.values())
        own = tensor if factor and factor.side == "A" else tensor.take(0, range(start, stop))
        yield name.replace(joined, part), own
        start = stop


def _unlike(a: int, b: int, shares: Sequence[Share]) -> UnshardError:
    first, second = (
        {entry.name: entry._replace(number=0) for entry in read_description(shares[rank][1])[0]}
        for rank in (a, b)
    )
    odd = sorted(name for name in first | second if first.get(name) != second.get(name))
    return UnshardError(
        f"ranks {a} and {b} should hold copies of one model, but differ in "
        f"{listing(odd, 4) if odd else 'their layout'}. Build the same model on every rank."
    )
