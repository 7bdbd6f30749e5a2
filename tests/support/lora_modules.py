"""LoRA on real Megatron linears, with Megatron-Bridge's attribute names, keys and TP axes."""

from fnmatch import fnmatch

import torch
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from torch import nn

from support.megatron_models import randomize, unwrap

ALL_LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
# A fused linear's parts, in row order, by the target names that select them one at a time.
PARTS = {
    "linear_qkv": {"linear_q": "adapter_q", "linear_k": "adapter_k", "linear_v": "adapter_v"},
    "linear_fc1": {"linear_fc1_gate": "adapter_gate", "linear_fc1_up": "adapter_up"},
}


def add_lora(models, targets=ALL_LINEARS, rank=4, alpha=8, canonical=False, seed=0):
    """Freeze `models`, add adapters with random A and B in place, and return them.

    A target is a linear's own name or a pattern for its whole local name. With `canonical`, fused
    linears get one adapter per part, and a target may name a single part (`linear_q`).
    """
    for chunk in unwrap(models):
        chunk.requires_grad_(False)
        for name, base in list(chunk.named_modules()):
            if not isinstance(base, ColumnParallelLinear | RowParallelLinear):
                continue
            parent, _, leaf = name.rpartition(".")
            whole = _matches(name, targets)
            if canonical and leaf in PARTS:
                adapter = SplitAdapter(base, leaf)
                for (target, part), rows in zip(PARTS[leaf].items(), adapter.rows):
                    wanted = whole or _matches(f"{parent}.{target}", targets)
                    adapter[part] = Adapter(base, name, rank, alpha, rows) if wanted else None
                if all(part is None for part in adapter.values()):
                    continue
            elif whole:
                adapter = Adapter(base, name, rank, alpha, base.output_size)
            else:
                continue
            setattr(chunk.get_submodule(parent), leaf, LoRALinear(base, adapter))
    return randomize(models, seed, only=".adapter.")


def _matches(name, targets):
    return any(fnmatch(name, target) or name.endswith(f".{target}") for target in targets)


class LoRALinear(nn.Module):
    """`named_parameters` shows `to_wrap.`; both kinds of state dict leave it out."""

    def __init__(self, to_wrap, adapter):
        super().__init__()
        self.to_wrap = to_wrap
        self.adapter = adapter

    def forward(self, hidden, *args, **kwargs):
        output, bias = self.to_wrap(hidden, *args, **kwargs)
        return output + self.adapter(hidden), bias

    def state_dict(self, destination=None, prefix="", keep_vars=False):
        state = {} if destination is None else destination
        for module, start in ((self.to_wrap, prefix), (self.adapter, f"{prefix}adapter.")):
            module.state_dict(destination=state, prefix=start, keep_vars=keep_vars)
        return state

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return {
            **self.to_wrap.sharded_state_dict(prefix, sharded_offsets, metadata),
            **self.adapter.sharded_state_dict(f"{prefix}adapter.", sharded_offsets, metadata),
        }


class Adapter(nn.Module):
    """`linear_in` is A and `linear_out` is B; B is split by rows whatever the base is."""

    def __init__(self, base, name, rank, alpha, rows):
        super().__init__()
        self.dim, self.alpha = rank, alpha
        self.base_linear_name = name
        self.config, self.tp_group, self.is_expert = base.config, base.tp_group, base.is_expert
        self.input_is_parallel = isinstance(base, RowParallelLinear)
        shared = {
            "config": base.config,
            "init_method": nn.init.zeros_,
            "bias": False,
            "skip_bias_add": True,
            "is_expert": base.is_expert,
            "tp_group": base.tp_group,
        }
        if self.input_is_parallel:
            self.linear_in = RowParallelLinear(
                base.input_size, rank, input_is_parallel=True, **shared
            )
        else:
            self.linear_in = ColumnParallelLinear(base.input_size, rank, **shared)
        self.linear_out = ColumnParallelLinear(rank, rows, **shared)

    def forward(self, hidden):
        group, scale = self.tp_group, self.alpha / self.dim
        low, _ = self.linear_in(hidden)
        if not self.input_is_parallel:
            return self.linear_out(_gather(low, group))[0] * scale
        if self.linear_in.explicit_expert_comm:
            # Expert linears leave the sum over ranks to the dispatcher, which adds this up too.
            low = reduce_from_tensor_model_parallel_region(low, group)
            scale /= group.size()
        return _gather(self.linear_out(low)[0], group) * scale

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = {}
        for name, linear in self.named_children():
            state.update(linear.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata))
        if self.base_linear_name.endswith("linear_fc1"):
            # Bridge halves B even for a lone gate or up adapter, so those rows get shuffled by TP.
            key = f"{prefix}linear_out.weight"
            state[key] = apply_swiglu_sharded_factory(state[key], sharded_offsets)
        return state


class SplitAdapter(nn.ModuleDict):
    """One adapter, or None, for each part of a fused linear."""

    def __init__(self, base, leaf):
        super().__init__()
        config, self.ranks = base.config, base.tp_group.size()
        if leaf == "linear_qkv":
            kv = config.num_query_groups * config.kv_channels
            self.rows = (config.num_attention_heads * config.kv_channels, kv, kv)
            self.groups = config.num_query_groups // self.ranks
        else:
            self.rows, self.groups = (base.output_size // 2,) * 2, 1

    def forward(self, hidden):
        parts = [
            hidden.new_zeros(*hidden.shape[:-1], rows // self.ranks) if a is None else a(hidden)
            for a, rows in zip(self.values(), self.rows)
        ]
        return torch.cat([part.unflatten(-1, (self.groups, -1)) for part in parts], -1).flatten(-2)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = {}
        for name, adapter in self.named_children():
            state.update(adapter.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata))
        return state


def _gather(tensor, group):
    if tensor.numel() == 0:  # an expert that was sent no token
        return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] * group.size())
    return gather_from_tensor_model_parallel_region(tensor, group)
