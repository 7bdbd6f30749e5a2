"""The state of Megatron's optimizers, and of the scheduler."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from unshard.converters.writers.team import Team
from unshard.tools.manager import shards, weights
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.shards import State

BY_BUCKET = "dp_reshardable"
"""Follows the gradient buffers, so it loads only at the model-parallel layout that saved it."""


def sharding(optimizer: Any) -> str | None:
    """How a distributed optimizer's state is cut; `None` for any other optimizer."""
    if not any(isinstance(part, DistributedOptimizer) for part in _parts(optimizer)):
        return None
    # Not `fully_reshardable`: in 0.16 it resumes wrongly with embeddings tied across stages.
    by_bucket = hasattr(DistributedOptimizer, "sharded_param_state_dp_reshardable")
    return BY_BUCKET if by_bucket else "fully_sharded_model_space"


@torch.no_grad()
def sharded(optimizer: Any, chunks: Sequence[Any], kind: str | None, loading: bool) -> State:
    _allocate(optimizer, loading)
    keywords: State = {"is_loading": loading}
    if "metadata" in inspect.signature(DistributedOptimizer.sharded_state_dict).parameters:
        chosen = {"distrib_optim_sharding_type": kind} if kind else {}
        keywords["metadata"] = weights.metadata() | chosen
    state = {"optimizer": optimizer.sharded_state_dict(weights.sharded(chunks), **keywords)}
    if kind == BY_BUCKET:
        _trim_padding(state)
    return state


def load(
    team: Team, folder: Path, optimizer: Any, chunks: Sequence[Any], kind: str | None
) -> State:
    """Restores the optimizer, and returns all that the folder holds."""
    loaded = shards.read(team, folder, lambda: sharded(optimizer, chunks, kind, loading=True))
    with jointly(team, f"{folder} could not be loaded"), torch.no_grad():
        optimizer.load_state_dict(loaded["optimizer"])
        _restore_steps(optimizer)
    return loaded


def load_scheduler(scheduler: Any, state: State) -> None:
    if hasattr(scheduler, "num_steps"):
        scheduler.num_steps = 0  # Megatron's adds the saved steps to those it has taken.
    scheduler.load_state_dict(state)


def _parts(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _parts(part)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def _allocate(optimizer: Any, loading: bool) -> None:
    """Adam has no state before its first step, and Megatron cannot describe one that has none."""
    for part in _parts(optimizer):
        plain = _is_torch_adam(part.optimizer)
        unborn = not loading and not part.optimizer.state
        if (plain or unborn) and getattr(part, "init_state_fn", None):
            part.init_state_fn(part.optimizer, part.config)
        for state in part.optimizer.state.values() if plain else ():
            state.setdefault("step", torch.tensor(0.0))


def _trim_padding(state: State) -> None:
    """In 0.16 a bucket's last padding can run past its end, and the save is then refused."""
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor) and len(shard.global_shape) == 1:
            room = shard.global_shape[0] - shard.global_offset[0]
            if 0 < room < shard.local_shape[0]:
                shard.data, shard.local_shape = shard.data[:room], (room,)


def _restore_steps(optimizer: Any) -> None:
    """Megatron leaves torch's Adam with one counter for all parameters, and with a stale value."""
    for part in _parts(optimizer):
        for group in part.optimizer.param_groups if _is_torch_adam(part.optimizer) else ():
            for parameter in group["params"]:
                state = part.optimizer.state[parameter]
                step = group.get("step", state.get("step", 0))
                device = parameter.device if group.get("fused") else "cpu"
                state["step"] = torch.tensor(float(step), device=device)


def _is_torch_adam(inner: Any) -> bool:
    """Megatron's fallback, where neither TransformerEngine nor Apex is installed."""
    return isinstance(inner, torch.optim.Adam | torch.optim.AdamW)
