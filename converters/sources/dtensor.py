"""Where one rank's DTensor or ShardedTensor lies in the whole, by its saved metadata."""

from math import prod
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.pickles import Record, fields_of
from unshard.converters.files.torch_file import TorchFile, sizes, unwrapped, well_formed
from unshard.converters.tensors import LazyTensor, Shape


def local_parts(file: TorchFile, value: Any) -> list[LazyTensor]:
    """The boxes that this rank holds, each inside the whole tensor's shape."""
    kind = ""
    if type(value) is Record and value.kind == "_rebuild_from_type_v2" and len(value.args) == 4:
        kind = getattr(value.args[1], "name", "")
    if kind == "DTensor":
        with well_formed(kind):
            return _dtensor(file, sizes(unwrapped(value)[1][2]), fields_of(value.args[3]))
    if kind == "ShardedTensor" or getattr(value, "kind", "") == "ShardedTensor":
        with well_formed("ShardedTensor"):
            return _sharded_tensor(file, value.args[3] if kind else value.state)
    return [file.tensor(value)]


def _sharded_tensor(file: TorchFile, state: tuple[Any, ...]) -> list[LazyTensor]:
    shape, parts = sizes(state[1].fields["size"]), []
    for shard in state[0]:
        local, box = file.tensor(shard.fields["tensor"]), shard.fields["metadata"].fields
        corner = sizes(box["shard_offsets"])
        if local.shape != sizes(box["shard_sizes"]) or not len(corner) == len(local.shape):
            raise ValueError
        if len(corner) != len(shape):
            raise ValueError
        parts.append(local.at(corner, shape))
    return parts


def _dtensor(file: TorchFile, shape: Shape, state: dict[str, Any]) -> list[LazyTensor]:
    spec = state["_spec"].fields
    mesh = spec["mesh"].fields
    if mesh["_coordinate_on_dim"] is None:
        return []
    cuts: dict[int, list[tuple[int, int, int]]] = {}
    axes = zip(
        spec["placements"], _mesh_shape(mesh), sizes(mesh["_coordinate_on_dim"]), strict=True
    )
    for placement, count, index in axes:
        if placement.kind in ("Shard", "_StridedShard"):
            factor = placement.fields.get("split_factor", 1)
            if index >= count or type(factor) is not int:
                raise ValueError
            axis = range(len(shape))[placement.fields["dim"]]
            cuts.setdefault(axis, []).append((count, index, factor))
        elif placement.kind != "Replicate":
            raise UnshardError(
                f"its placement is {placement.kind}, so no rank holds the values themselves. "
                "Redistribute it to Shard or Replicate before saving."
            )
    box = [range(size) for size in shape]
    for axis, found in cuts.items():
        for count, index in _in_cutting_order(found):
            step = -(-len(box[axis]) // count)
            box[axis] = box[axis][index * step : (index + 1) * step]
    local, expected = file.tensor(state["_local_tensor"]), tuple(map(len, box))
    if not all(expected) and not local.pieces:
        return [LazyTensor(shape, local.dtype, ())]
    if local.shape != expected:
        raise UnshardError(
            f"its shard is {list(local.shape)}, but its mesh and placements give this rank "
            f"{list(expected)}. The file is damaged; use another save."
        )
    return [local.at(tuple(side.start for side in box), shape)]


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" not in mesh:
        return sizes(unwrapped(mesh["mesh"])[1][2])
    layout = mesh["_layout"].fields
    axes = (
        [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    )
    axes = [axes] if type(axes) is int else axes
    return sizes([axis if type(axis) is int else prod(sizes(axis)) for axis in axes])


def _in_cutting_order(cuts: list[tuple[int, int, int]]) -> list[tuple[int, int]]:
    """Mesh axes cut in turn, but a strided one waits until `split_factor` parts exist."""
    order: list[tuple[int, int]] = []
    for count, index, factor in reversed(cuts):
        made = [prod(size for size, _ in order[:done]) for done in range(len(order) + 1)]
        if factor not in made:
            raise UnshardError(
                f"its _StridedShard placement (split factor {factor}) matches no order of mesh "
                "axes. Save it with torch.distributed.checkpoint instead."
            )
        order.insert(made.index(factor), (count, index))
    return order
