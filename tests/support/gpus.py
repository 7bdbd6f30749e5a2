"""Move a running job from the CPU and gloo to GPUs and NCCL: fake ones, or real ones if asked for.

A test builds its model and takes the CPU's answer first. It then calls `switch`, and requires the
same bytes. `tests/live/run-on-gpus` sets `UNSHARD_TEST_GPUS`, which selects the real devices.
"""

import os

import torch
import torch.distributed as dist

from support import fake_cuda, fake_nccl

REAL = bool(os.environ.get("UNSHARD_TEST_GPUS"))
_MEGATRON_AXES = "tp", "pp", "ep", "expt_tp"
# The patches that let Megatron run on a CPU replace these.
_UNPATCHED = torch.cuda.current_device, torch.cuda.synchronize, torch.Tensor.cuda


def switch(models=(), default=True):
    """Give this rank its device, and return a group of all ranks that takes only GPU tensors.

    With `default`, that group and others like it replace the job's and the Megatron models' own.
    """
    if REAL:
        torch.cuda.current_device, torch.cuda.synchronize, torch.Tensor.cuda = _UNPATCHED
        torch.cuda.set_device(dist.get_rank())
    else:
        fake_cuda.install(dist.get_rank())
        fake_nccl.install()
    backend = "nccl" if REAL else fake_nccl.NAME
    everyone = dist.new_group(backend=backend)
    for axis in _MEGATRON_AXES:
        if models:
            twin = _twin(getattr(models[0].pg_collection, axis), backend)
            for model in models:
                setattr(model.pg_collection, axis, twin)
    if default:
        dist.distributed_c10d._update_default_pg(everyone)
    return everyone


def _twin(group, backend):
    members = [None] * dist.get_world_size()
    dist.all_gather_object(members, tuple(dist.get_process_group_ranks(group)))
    twins = {ranks: dist.new_group(list(ranks), backend=backend) for ranks in sorted(set(members))}
    return twins[members[dist.get_rank()]]


def device():
    return torch.device("cuda", dist.get_rank())


def move(modules):
    """Put the parameters and buffers on this rank's device. Of a DTensor, the shard moves."""
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()):
            if hasattr(tensor, "_local_tensor"):
                tensor._local_tensor = tensor._local_tensor.detach().to(device())
            else:
                tensor.data = tensor.data.to(device())
    return modules
