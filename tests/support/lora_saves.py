"""The ways in which verl and Megatron-Bridge save adapters without their base."""

import re
from collections import defaultdict

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu

from support.megatron_files import _rank_name
from support.megatron_models import sharded_state

_EXPERT = re.compile(r"(.*\.experts)\.local_experts\.\d+\.(.*)")
SHARED = {
    "per expert": (),
    "shared": ("linear_in.weight", "linear_out.weight"),
    "shared outer": ("fc1.adapter.linear_in.weight", "fc2.adapter.linear_out.weight"),
}
"""The factors that all of a rank's grouped experts have in common, in each of Bridge's forms."""


def _adapters(state):
    return {k: v for k, v in state.items() if ".adapter." in k and "_extra_state" not in k}


def save_dist_adapters(chunk, folder):
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save({"model": _adapters(sharded_state(chunk))}, str(folder))


def save_adapter_files(chunk, folder, grouped=None):
    """verl 0.7's files. With a `grouped` form, the model's experts first come to share factors."""
    state = _adapters(chunk.state_dict())
    experts = defaultdict(list)
    for name in list(state) if grouped else ():
        if expert := _EXPERT.fullmatch(name):
            experts[f"{expert[1]}.{expert[2]}"].append(state.pop(name))
    for name, factors in experts.items():
        if name.endswith(SHARED[grouped]):
            for other in factors[1:]:
                other.copy_(factors[0])
            state[name] = factors[0] if grouped == "shared" else factors[0][None]
        else:
            state[name] = torch.stack(factors)
    (folder / "adapter_checkpoint").mkdir(parents=True, exist_ok=True)
    if mpu.get_expert_data_parallel_rank() == 0:
        path = folder / "adapter_checkpoint" / f"{_rank_name()}_adapter.pt"
        torch.save({"adapter_state_dict": state}, path)
    dist.barrier()
