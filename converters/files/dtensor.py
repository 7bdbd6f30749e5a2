"""Place one rank's DTensor or ShardedTensor in the whole tensor, by its saved metadata."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.files.pickles import Record, fields_of
from unshard.converters.files.torch_file import TorchFile, sizes, unwrapped, well_formed
from unshard.converters.tensors.lazy import Box, LazyTensor, Shape


class _Cut(NamedTuple):
    """One mesh axis's cut of a tensor's `axis` into `parts`, of which this rank has `part`."""

    axis: int
    parts: int
    part: int
    split_factor: int


def local_parts(file: TorchFile, value: Any) -> list[LazyTensor]:
    """Return the boxes that this rank holds, each as an unfilled tensor of the whole shape."""
    kind = _subclass(value)
    if kind == "DTensor":
        with well_formed(kind):
            return _dtensor(file, sizes(unwrapped(value)[1][2]), fields_of(value.args[3]))
    if kind == "ShardedTensor" or getattr(value, "kind", "") == "ShardedTensor":
        with well_formed("ShardedTensor"):
            return _sharded_tensor(file, value.args[3] if kind else value.state)
    return [file.tensor(value)]


def mesh_size(value: Any) -> int | None:
    """Return the number of ranks in a DTensor's mesh, or `None` for any other value."""
    if _subclass(value) != "DTensor":
        return None
    return prod(_mesh_shape(fields_of(value.args[3])["_spec"].fields["mesh"].fields))


def _subclass(value: Any) -> str:
    """Return the name of the tensor subclass that a record rebuilds, or an empty string."""
    if type(value) is Record and value.kind == "_rebuild_from_type_v2" and len(value.args) == 4:
        return getattr(value.args[1], "name", "")
    return ""


def _sharded_tensor(file: TorchFile, state: tuple[Any, ...]) -> list[LazyTensor]:
    shape, parts = sizes(state[1].fields["size"]), []
    for shard in state[0]:
        local, box = file.tensor(shard.fields["tensor"]), shard.fields["metadata"].fields
        corner = sizes(box["shard_offsets"])
        fits = len(corner) == len(local.shape) == len(shape)
        if not fits or local.shape != sizes(box["shard_sizes"]):
            raise ValueError
        parts.append(local.at(corner, shape))
    return parts


def _dtensor(file: TorchFile, shape: Shape, state: dict[str, Any]) -> list[LazyTensor]:
    spec = state["_spec"].fields
    if type(spec["mesh"]) is not Record:
        raise ValueError
    if (place := _coordinates(spec["mesh"])) is None:
        return []
    cuts = []
    for placement, (count, index) in zip(spec["placements"], place, strict=True):
        if placement.kind in ("Shard", "_StridedShard"):
            axis, factor = placement.fields["dim"], placement.fields.get("split_factor", 1)
            if index >= count or type(axis) is not int or type(factor) is not int:
                raise ValueError
            cuts.append(_Cut(range(len(shape))[axis], count, index, factor))
        elif placement.kind != "Replicate":
            raise UnshardError(
                f"its placement is {placement.kind}, so no rank holds the values themselves. "
                "Redistribute it to Shard or Replicate before saving."
            )
    local, box = file.tensor(state["_local_tensor"]), _box(shape, tuple(cuts))
    if not all(box) and not local.pieces:
        return [LazyTensor(shape, local.dtype, ())]
    if local.shape != (expected := tuple(map(len, box))):
        raise UnshardError(
            f"its shard is {list(local.shape)}, but its mesh and placements give this rank "
            f"{list(expected)}. The file is damaged; use another save."
        )
    return [LazyTensor(shape, local.dtype, (local.pieces[0]._replace(box=box),))]


@lru_cache(maxsize=256)
def _box(shape: Shape, cuts: tuple[_Cut, ...]) -> Box:
    """Return the box that the cuts leave to this rank. Each cut divides as `torch.chunk` does."""
    box = [range(size) for size in shape]
    for axis in range(len(shape)):
        for count, index in _in_cutting_order([cut for cut in cuts if cut.axis == axis]):
            step = -(-len(box[axis]) // count)
            box[axis] = box[axis][index * step : (index + 1) * step]
    return tuple(box)


@lru_cache(maxsize=4)
def _coordinates(mesh: Record) -> list[tuple[int, int]] | None:
    """Return each mesh axis's size and this rank's index, or `None` for a rank outside the mesh."""
    indexes = mesh.fields["_coordinate_on_dim"]
    if indexes is None:
        return None
    return list(zip(_mesh_shape(mesh.fields), sizes(indexes), strict=True))


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Return a mesh's shape, in any of the forms in which torch's releases pickle it."""
    if "_layout" not in mesh:
        return sizes(unwrapped(mesh["mesh"])[1][2])
    layout = mesh["_layout"].fields
    axes = (
        [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    )
    axes = [axes] if type(axes) is int else axes
    return sizes([axis if type(axis) is int else prod(sizes(axis)) for axis in axes])


def _in_cutting_order(cuts: list[_Cut]) -> list[tuple[int, int]]:
    """Return each cut's count and index, in the order in which the cuts apply.

    Mesh axes cut in turn, except that a strided cut waits until `split_factor` parts exist.
    """
    order: list[tuple[int, int]] = []
    for _, count, index, factor in reversed(cuts):
        made = [prod(size for size, _ in order[:done]) for done in range(len(order) + 1)]
        if factor not in made:
            raise UnshardError(
                f"its _StridedShard placement (split factor {factor}) matches no order of mesh "
                "axes. Save it with torch.distributed.checkpoint instead."
            )
        order.insert(made.index(factor), (count, index))
    return order
