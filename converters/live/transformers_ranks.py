"""Describe a rank's share of a transformers model, and make a catalogue of all the ranks' shares.

The model may be plain, under DDP, or made of DTensors, and PEFT or TRL may wrap it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from unshard.arch import UnshardError
from unshard.arch.names.adapters import factor_of
from unshard.converters.live import hf_objects, modules
from unshard.converters.live.local import Entry, Local, Place, Share, Survey, read_description
from unshard.converters.live.mesh_cuts import MeshCut, local_boxes
from unshard.converters.live.torch_tensors import dtype_of
from unshard.converters.options import LoraMode
from unshard.converters.sources.catalogue import Catalogue, Replica
from unshard.converters.tensors.dtypes import DTYPES
from unshard.converters.tensors.lazy import LazyTensor, Piece, row_major

_OUTSIDE = -1
"""The coordinates of a rank on a mesh that it does not belong to."""
_TRAINED_COPY = re.compile(
    r"(?P<module>.+)\.(modules_to_save|trainable_tokens_delta|trainable_tokens_original)"
    r"\.(?P<adapter>[^.]+)"
)
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
"""Matches the step from one of PEFT's wrappers to the module that it wraps."""
Shards = list[tuple[tuple[int, ...], int]]
"""For each distinct shard of a tensor, its index in each cut and its replica group."""


def local_share(chunks: list[Any], lora: LoraMode) -> Local:
    """Return this rank's share of a model that has transformers' names."""
    if len(chunks) > 1:
        raise UnshardError("only a Megatron model can be a list of stages. Give one module.")
    (model,) = chunks
    _reshard(model)
    active, adapter_fields = hf_objects.active_adapters(model)
    local = Local(
        chunks=chunks,
        is_megatron=False,
        fields=hf_objects.own_config(model),
        adapter_fields=adapter_fields,
    )
    rslora = bool(adapter_fields.get("use_rslora"))
    meshes: dict[int, int] = {}
    trainable = set()
    for name, shown, parameter in _in_use(model, active):
        _refuse_flattened(name, parameter)
        values, mesh, cuts = parameter, None, list[MeshCut]()
        if hasattr(parameter, "device_mesh") and hasattr(parameter, "placements"):
            values, cuts = _shard_of(name, parameter)
            mesh = _place_on(getattr(parameter, "device_mesh"), meshes, local)  # noqa: B009
        needed = lora != "adapter" or parameter.requires_grad or bool(_adapter_of(name))
        number = local.number(name, parameter, values, needed)
        if parameter.requires_grad:
            trainable.add(number)
        local.entries.append(
            Entry(
                name=shown,
                number=number,
                shape=tuple(parameter.shape),
                strides=() if cuts else values.stride(),
                dtype=dtype_of(parameter).name,
                alpha=None if lora == "base" else modules.adapter_alpha(model, name, rslora),
                mesh=mesh,
                cuts=cuts,
            )
        )
    local.facts["trainable"] = sorted(trainable)
    return local


def _in_use(model: Any, active: list[str]) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield the tensors that are not an inactive adapter's, each with two names.

    The second is the name that the tensor would have if those adapters had never been added.
    """
    kept, used, idle = [], set(), set()
    for name, tensor in modules.named_tensors(model):
        if found := _adapter_of(name):
            module, adapter = found
            if active and adapter not in active:
                idle.add(module)
                continue
            used.add(module)
        kept.append((name, tensor))
    idle -= used
    for name, tensor in kept:
        shown = name
        for wrapper in reversed(list(_WRAPPED.finditer(name))):
            if name[: wrapper.start()] in idle:
                shown = shown[: wrapper.start()] + shown[wrapper.end() :]
        yield name, shown, tensor


def _adapter_of(name: str) -> tuple[str, str] | None:
    """Return the adapted module and the name of the PEFT adapter that a tensor belongs to."""
    if factor := factor_of(name, megatron=False):
        return (factor.module, factor.adapter) if factor.adapter else None
    copy = _TRAINED_COPY.match(name)
    return (copy["module"], copy["adapter"]) if copy else None


def _reshard(model: Any) -> None:
    """Give FSDP2's modules their sharded parameters back, as `state_dict` does.

    After a forward pass a module may hold gathered copies instead, in the precision of the compute.
    """
    for module in model.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            module.reshard()


def _refuse_flattened(name: str, parameter: torch.Tensor) -> None:
    if "_fsdp_wrapped_module" in name or hasattr(parameter, "ds_id"):
        raise UnshardError(
            f"{name} belongs to FSDP1 or DeepSpeed ZeRO-3, which keep parameters flattened. Use "
            "FSDP2 (fully_shard), or save a checkpoint and convert that."
        )


def _shard_of(name: str, parameter: Any) -> tuple[torch.Tensor, list[MeshCut]]:
    """Return this rank's shard of a DTensor, and the cuts that made the shard."""
    mesh, shape, cuts = parameter.device_mesh, tuple(parameter.shape), []
    for mesh_axis, placement in enumerate(parameter.placements):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            axis, factor = placement.dim % len(shape), int(getattr(placement, "split_factor", 1))
            cuts.append(MeshCut(mesh_axis, axis, mesh.size(mesh_axis), factor))
        elif kind != "Replicate":
            raise UnshardError(
                f"{name} has the placement {kind}, so no rank holds the values themselves. "
                "Redistribute it to Shard or Replicate."
            )
    with torch.no_grad():
        shard = parameter.to_local()
    if cuts and (place := mesh.get_coordinate()) is not None:
        wanted, _ = local_boxes(shape, tuple(cuts), tuple(place[cut.mesh_axis] for cut in cuts))
        if (shard.numel() or prod(wanted)) and (shard.shape != wanted or not shard.is_contiguous()):
            raise UnshardError(
                f"this rank's shard of {name} is {list(shard.shape)} with the strides "
                f"{list(shard.stride())}, but its placements make it a contiguous {list(wanted)}. "
                "Make the DTensor with distribute_tensor, or from a contiguous shard of that shape."
            )
    return shard, cuts


def _place_on(mesh: Any, meshes: dict[int, int], local: Local) -> int:
    """Return where a mesh's coordinates begin in the rank's place, and add them if they are new."""
    key = hash(mesh)
    if key not in meshes:
        meshes[key] = len(local.place)
        local.place += tuple(mesh.get_coordinate() or [_OUTSIDE] * mesh.ndim)
    return meshes[key]


def survey(shares: Sequence[Share]) -> Survey:
    """Make a catalogue of whole tensors. The ranks that hold one shard form a replica group."""
    catalogue = Catalogue(naming="hf", parallel_sizes={"world": len(shares)})
    found, names = Survey(catalogue=catalogue, shares=shares), dict[str, None]()
    # Ranks give different descriptions if they are stages of a pipeline.
    stages: dict[bytes, dict[int, Place]] = defaultdict(dict)
    for rank, (place, description) in enumerate(shares):
        stages[description][rank] = place
    for description, places in stages.items():
        layouts: dict[tuple[int | None, tuple[int, ...]], Shards] = {}
        entries, facts = read_description(description)
        # A trainer keeps the copies of a tied weight on two stages equal by summing gradients.
        trainable = set(facts["trainable"] if len(stages) == 1 else ())
        for entry in entries:
            cuts = tuple(MeshCut(*cut) for cut in entry.cuts)
            layout = entry.mesh, tuple(cut.mesh_axis for cut in cuts)
            if layout not in layouts:
                layouts[layout] = _add_groups(found, places, *layout)
            names[entry.name] = None
            if layouts[layout]:
                tensor = _whole(found, entry, cuts, layouts[layout])
                if entry.number in trainable:
                    found.trainable.update(piece.store for piece in tensor.pieces if piece.store)
                if (kept := catalogue.tensors.setdefault(entry.name, tensor)) is not tensor:
                    catalogue.replicas.append(Replica(entry.name, kept, tensor))
    if absent := [name for name in names if name not in catalogue.tensors]:
        raise _incomplete(absent[0])
    return found


def _add_groups(
    found: Survey, places: dict[int, Place], mesh: int | None, mesh_axes: tuple[int, ...]
) -> Shards:
    """Add a replica group for each shard of the tensors that are cut along these mesh axes."""
    holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, place in places.items():
        if mesh is None:
            holders[()].append(rank)
        elif place[mesh] != _OUTSIDE:
            holders[tuple(place[mesh + axis] for axis in mesh_axes)].append(rank)
    shards = []
    for indexes in sorted(holders):
        shards.append((indexes, len(found.groups)))
        found.groups.append(tuple(holders[indexes]))
    return shards


def _whole(found: Survey, entry: Entry, cuts: tuple[MeshCut, ...], shards: Shards) -> LazyTensor:
    shape, dtype = tuple(entry.shape), DTYPES[entry.dtype]
    if len(shards) < prod(cut.parts for cut in cuts):
        raise _incomplete(entry.name)
    if not cuts:
        ((_, group),) = shards
        return LazyTensor.view(found.store(group, entry), shape, dtype, 0, tuple(entry.strides))
    pieces: list[Piece] = []
    for indexes, group in shards:
        local_shape, boxes = local_boxes(shape, cuts, indexes)
        if boxes:
            store, strides = found.store(group, entry), row_major(local_shape)
            pieces += (Piece(box, store, offset, strides) for box, offset in boxes)
    return LazyTensor(shape, dtype, tuple(pieces))


def _incomplete(name: str) -> UnshardError:
    return UnshardError(
        f"the ranks do not hold all shards of {name}. Build the same model on every rank, and "
        "give a group= that has every rank of the model's device mesh."
    )
