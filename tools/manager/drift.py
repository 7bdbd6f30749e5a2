"""Find weights whose copies differ between ranks. A save in shards keeps only one copy of each."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

from unshard.arch.names.transformers import STATISTICS
from unshard.converters.group import Group
from unshard.converters.live.checksums import checksum
from unshard.tools.manager import weights
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.failures import jointly


def drifted(group: Group, job: ManagerConfig, chunks: Sequence[Any]) -> list[str]:
    """Return the names of the weights whose copies differ, unless the job allows that."""
    if job.allow_mismatch or not {"model", "hf_model"}.intersection(job.save_contents):
        return []
    with jointly(group, "the ranks' copies of the weights could not be compared"):
        shards = _shards(chunks)
        rows = [(_place(shard), checksum(shard.data.detach())) for shard in shards]
        own = np.array([(place, int(value)) for place, value in rows], np.int64).reshape(-1, 2)
    places, values = np.concatenate(group.gather(own)).T
    _, first, same_place = np.unique(places, return_index=True, return_inverse=True)
    unequal = set(places[values != values[first][same_place]].tolist())
    if not unequal:
        return []
    names = {shard.key for shard in shards if _place(shard) in unequal}
    return sorted(set().union(*group.gather(names)))


def _shards(chunks: Sequence[Any]) -> list[Any]:
    """Return this rank's plain shards, but for the statistics that each rank keeps for itself."""
    state = weights.sharded([chunk for chunk in chunks if hasattr(chunk, "sharded_state_dict")])
    apply_factories(state)
    return [
        shard
        for shard in nested_values(state)
        if isinstance(shard, ShardedTensor)
        and type(shard.data) in (torch.Tensor, torch.nn.Parameter)
        and shard.key.rpartition(".")[2] not in (*STATISTICS, "_extra_state")
    ]


def _place(shard: Any) -> int:
    """Return a number that all copies of one shard have, and no other shard."""
    text = repr((shard.key, shard.global_offset, shard.local_shape))
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest(), "little")
