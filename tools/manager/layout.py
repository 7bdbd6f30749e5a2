"""The job's parallel layout, and what a change of it means for saved state."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state as mpu

from unshard.tools.manager.manifest import Layout

OPTIMIZER = "tp", "pp", "vpp", "ep", "etp", "order"
"""The axes that must be unchanged for optimizer state that was saved by bucket to load."""
RNG = "tp", "pp", "cp", "dp", "ep", "etp"
"""The axes that must be unchanged for RNG state to load."""


def current(chunks: Sequence[Any]) -> Layout:
    """Return the size of each parallel axis, and the order of the axes among the ranks."""
    ranks = {axis: dist.get_process_group_ranks(group) for axis, group in _groups().items()}
    sizes = {axis: len(members) for axis, members in ranks.items()}
    if not getattr(getattr(chunks[0], "config", None), "num_moe_experts", None):
        sizes.update(ep=1, etp=1)
    # The distributed optimizer files its state by rank, so the order of the axes matters to it.
    strides = {a: abs(ranks[a][1] - ranks[a][0]) for a in ("tp", "etp", "ep", "pp") if sizes[a] > 1}
    return {
        **sizes,
        "vpp": len(chunks),
        "order": "-".join(sorted(strides, key=strides.__getitem__)),
    }


def place() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape of the grid of all ranks, and this rank's cell in the grid."""
    groups = [_groups()[axis] for axis in ("pp", "tp", "cp", "dp")]
    return tuple(map(dist.get_world_size, groups)), tuple(map(dist.get_rank, groups))


def changes(saved: Layout, now: Layout, axes: Sequence[str]) -> str:
    """Describe how the layout has changed along `axes`. An empty string means no change."""
    changed = [axis for axis in axes if saved.get(axis) != now[axis]]
    changed = [axis for axis in changed if axis != "order"] or changed
    return ", ".join(f"{axis} was {saved.get(axis)} and is {now[axis]}" for axis in changed)


def _groups() -> dict[str, Any]:
    return {
        "tp": mpu.get_tensor_model_parallel_group(),
        "pp": mpu.get_pipeline_model_parallel_group(),
        "cp": mpu.get_context_parallel_group(),
        "dp": mpu.get_data_parallel_group(),
        "ep": mpu.get_expert_model_parallel_group(),
        "etp": mpu.get_expert_tensor_parallel_group(),
    }
