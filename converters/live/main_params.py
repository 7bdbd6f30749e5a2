"""Bring the fp32 weights that Megatron's optimizer keeps up to date after a load.

The optimizer steps its own copy of each 16-bit parameter, and then overwrites the parameter with
it. A copy that stayed as it was would undo the load at the next step.
"""

from typing import Any

import torch

from unshard.converters.live.live_model import warn
from unshard.converters.live.modules import layers_of
from unshard.converters.live.param_gather import hook_owners
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_tensors import is_offloaded

_STALE = (
    "The model's optimizer has fp32 weights that could not be reached, and its next step would "
    "undo this load. Give optimizer=, or call optimizer.reload_model_params() now."
)


def refresh_main_params(models: Any, optimizer: Any, group: TorchGroup) -> None:
    """Copy the parameters into their optimizer, even if it is not given. Every rank calls this."""
    with group.sync_errors():
        if hasattr(optimizer, "reload_model_params"):
            optimizer.reload_model_params()
            stale = 0
        else:
            stale = sum(map(_refresh_chunk, layers_of(models)))
    if group.bounds(stale)[1]:
        with group.sync_errors():
            warn(group, [_STALE])


@torch.no_grad()
def _refresh_chunk(layers: list[Any]) -> int:
    """Refresh each parameter's `main_param`, and return how many of them stay stale."""
    shards, stale = _own_shards([*layers, *hook_owners(layers[-1])]), 0
    for parameter in layers[-1].parameters():
        if not hasattr(parameter, "main_param"):
            continue
        main, values = parameter.main_param, parameter.view(-1)
        if getattr(parameter, "main_param_sharded", False) and parameter in shards:
            values = values[shards[parameter]]
        elif main is None:
            continue  # Another rank steps this parameter.
        if main is not None and main.numel() == len(values) and not is_offloaded(main):
            main.copy_(values.view(main.shape))
        elif len(values):
            stale += 1
    return stale


def _own_shards(wrappers: list[Any]) -> dict[torch.Tensor, slice]:
    """Return the elements of each parameter that the distributed optimizer steps on this rank.

    The ranks take equal parts of each of DDP's buckets, so only that wrapper shows the parts.
    """
    ddp = next((each for each in wrappers if hasattr(each, "expert_parallel_buffers")), None)
    if ddp is None:
        return {}
    shards = {}
    for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers):
        ranks = buffer.data_parallel_group
        for parameter, (start, _, number) in buffer.param_index_map.items():
            bucket = buffer.buckets[number]
            size = bucket.grad_data.numel() // ranks.size()
            first = bucket.offset + ranks.rank() * size - start
            shards[parameter] = slice(max(first, 0), max(first + size, 0))
    return shards
