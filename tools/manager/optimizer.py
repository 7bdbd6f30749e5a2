"""Save and restore the state of Megatron's optimizers, and of the scheduler."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from unshard.converters.group import Group
from unshard.tools.manager import dist_io, formats, weights
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.formats import BY_BUCKET, BY_PARAMETER, FLATTENED, RELEASE

_GROUP_IDENTITY = "wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr"


def is_distributed(optimizer: Any) -> bool:
    """Return whether the optimizer shards its state over the data-parallel ranks."""
    return any(isinstance(part, DistributedOptimizer) for part in _parts(optimizer))


def sharding(optimizer: Any, reshardable: bool) -> str | None:
    """Return the format to save a distributed optimizer in, or `None` for any other optimizer."""
    if not is_distributed(optimizer):
        return None
    if not hasattr(DistributedOptimizer, "sharded_param_state_dp_reshardable"):
        return FLATTENED
    return BY_PARAMETER if reshardable else BY_BUCKET


def misplaces_parameters(optimizer: Any) -> bool:
    """Return whether a reshardable save of this optimizer would hold wrong values.

    Before 0.21, megatron-core reads from the wrong offset in any bucket that follows a padded one.
    """
    buffers = (buffer for part in _parts(optimizer) for buffer in getattr(part, "buffers", ()))
    buckets = (bucket for buffer in buffers for bucket in buffer.buckets[:-1])
    return RELEASE < (0, 21) and any(b.numel_unpadded < b.grad_data.numel() for b in buckets)


@torch.no_grad()
def sharded(optimizer: Any, chunks: Sequence[Any], metadata: State, loading: bool) -> State:
    """Return the optimizer's sharded state, to be saved or to be filled by a load."""
    _allocate(optimizer, loading)
    keywords: State = {"is_loading": loading}
    if "metadata" in inspect.signature(DistributedOptimizer.sharded_state_dict).parameters:
        keywords["metadata"] = weights.metadata() | metadata
    state = {"optimizer": optimizer.sharded_state_dict(weights.sharded(chunks), **keywords)}
    if metadata.get(formats.KIND) == BY_BUCKET:
        _trim_padding(state)
    return state


def misfit(
    group: Group, folder: Path, optimizer: Any, chunks: Sequence[Any], kind: str | None
) -> str:
    """Return why the folder's state cannot be loaded, or an empty string.

    Megatron would find out only halfway through, after the weights had changed.
    """
    if (kind is not None) != any(group.gather(is_distributed(optimizer))):
        return "use_distributed_optimizer has changed"
    with jointly(group, f"{folder} could not be loaded"):
        stored = dist_io.shapes(folder)
        unreadable = formats.unreadable(kind, stored)
        by_bucket = kind == BY_BUCKET and not unreadable
        state = (
            sharded(optimizer, chunks, formats.metadata(kind), loading=False) if by_bucket else {}
        )
        own = {s.key: s.global_shape for s in nested_values(state) if isinstance(s, ShardedTensor)}
    wanted = set().union(*group.gather(formats.buckets(own)))
    if by_bucket and wanted != formats.buckets(stored):
        return "it follows other gradient buckets, so the layout, bucket size or model has changed"
    return unreadable


def load(
    group: Group, folder: Path, optimizer: Any, chunks: Sequence[Any], kind: str | None
) -> State:
    """Restore the optimizer, and return all the state that the folder holds."""

    def wanted() -> State:
        metadata = formats.metadata_as_stored(kind, dist_io.shapes(folder))
        return sharded(optimizer, chunks, metadata, loading=True)

    loaded = dist_io.read(group, folder, wanted)
    with jointly(group, f"{folder} could not be loaded"), torch.no_grad():
        before = _group_settings(optimizer)
        optimizer.load_state_dict(loaded["optimizer"])
        _match_groups(optimizer, before)
        _restore_steps(optimizer)
    return loaded


def _group_settings(optimizer: Any) -> list[list[State]]:
    """Return the settings of each parameter group, for each optimizer of a chain."""
    return [
        [
            {name: value for name, value in param_group.items() if name != "params"}
            for param_group in groups
        ]
        for groups in (part.optimizer.param_groups for part in _parts(optimizer))
    ]


def _match_groups(optimizer: Any, before: list[list[State]]) -> None:
    """Give each parameter group its own saved settings.

    Before 0.14, Megatron assigns rank 0's groups by position, which can swap weight decays.
    """
    if RELEASE >= (0, 14):
        return
    for part, own, saved in zip(_parts(optimizer), before, _group_settings(optimizer)):
        for param_group, old in zip(part.optimizer.param_groups, own):
            alike = (s for s in saved if all(s.get(n) == old.get(n) for n in _GROUP_IDENTITY))
            param_group.update(next(alike, {name: old[name] for name in old.keys() - {"step"}}))


def load_scheduler(scheduler: Any, state: State) -> None:
    """Restore a scheduler's state."""
    if hasattr(scheduler, "num_steps"):
        scheduler.num_steps = 0  # Megatron's adds the saved steps to those it has taken.
    scheduler.load_state_dict(state)


def _parts(optimizer: Any) -> Iterator[Any]:
    """Yield each optimizer of a chain that has parameters on this rank."""
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _parts(part)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def _allocate(optimizer: Any, loading: bool) -> None:
    """Create Adam's state before its first step, since Megatron cannot describe an empty state."""
    for part in _parts(optimizer):
        torch_adam = _is_torch_adam(part.optimizer)
        before_first_step = not loading and not part.optimizer.state
        if (torch_adam or before_first_step) and getattr(part, "init_state_fn", None):
            part.init_state_fn(part.optimizer, part.config)
        if torch_adam:
            for state in part.optimizer.state.values():
                state.setdefault("step", torch.tensor(0.0))


def _trim_padding(state: State) -> None:
    """Cut padding that runs past a bucket's end, for which megatron-core 0.16 refuses to save."""
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor) and len(shard.global_shape) == 1:
            room = shard.global_shape[0] - shard.global_offset[0]
            if 0 < room < shard.local_shape[0]:
                shard.data, shard.local_shape = shard.data[:room], (room,)


def _restore_steps(optimizer: Any) -> None:
    """Give each parameter its own step counter, as torch's Adam expects.

    Megatron leaves one counter for all parameters, with a stale value.
    """
    for part in _parts(optimizer):
        if not _is_torch_adam(part.optimizer):
            continue
        for param_group in part.optimizer.param_groups:
            for parameter in param_group["params"]:
                state = part.optimizer.state[parameter]
                step = param_group.get("step", state.get("step", 0))
                device = parameter.device if param_group.get("fused") else "cpu"
                state["step"] = torch.tensor(float(step), device=device)


def _is_torch_adam(inner: Any) -> bool:
    """Return whether this is the Adam that Megatron uses without TransformerEngine and Apex."""
    return isinstance(inner, torch.optim.Adam | torch.optim.AdamW)
