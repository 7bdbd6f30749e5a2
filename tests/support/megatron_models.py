"""Build, fill, wrap and run real `GPTModel` chunks."""

import copy
import itertools
import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    apply_factories,
    apply_factory_merges,
)
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_decoder_layer_specs,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import (
    gather_from_tensor_model_parallel_region,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
)
from megatron.core.transformer.module import Float16Module

from support.megatron_config import position_settings, transformer_config


class ValueHead(torch.nn.Linear):
    """A critic's replicated head, called as `GPTModel` calls its output layer."""

    def forward(self, hidden, weight=None, runtime_gather_output=None):
        return super().forward(hidden).float(), None


def build_model(
    hf_config,
    *,
    dtype=torch.float32,
    value_head=False,
    value_bias=True,
    vocab=None,
    grouped=False,
    **overrides,
):
    """This rank's chunks, one per virtual stage; `overrides` go to `TransformerConfig`.

    Multi-token prediction is built only on request (`mtp_num_layers=1`), as in real runs.
    """
    if grouped:
        overrides.update(moe_grouped_gemm=True, moe_use_legacy_grouped_gemm=True)
    config = transformer_config(hf_config, dtype, **overrides)
    tp, vpp = config.tensor_model_parallel_size, config.virtual_pipeline_model_parallel_size
    tied = hf_config.get("tie_word_embeddings", False) and not value_head
    rotary = position_settings(hf_config)
    chunks = []
    for stage in range(vpp) if vpp else [None]:
        spec = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
        mtp = None
        if config.mtp_num_layers:
            last = get_gpt_decoder_layer_specs(config, False, "RMSNorm")[-1]
            mtp = get_gpt_mtp_block_spec(config, last, False, vp_stage=stage)
        chunk = GPTModel(
            config,
            spec,
            vocab_size=vocab or -(-hf_config["vocab_size"] // tp) * tp,
            max_sequence_length=hf_config["max_position_embeddings"],
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=tied,
            mtp_block_spec=mtp,
            vp_stage=stage,
            **rotary,
        )
        if value_head and chunk.post_process:
            chunk.output_layer = ValueHead(config.hidden_size, 1, bias=value_bias)
        for parameter in chunk.parameters():
            parameter.data = parameter.data.to(dtype)  # torch's norms ignore `params_dtype`
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunk.unpadded_vocab_size = hf_config["vocab_size"]
        chunk.rope_scaling_factor = rotary.get("rope_scaling_factor", 8.0)  # for `run_args`
        chunks.append(chunk.eval())
    return chunks


def unwrap(models):
    """The bare chunks."""
    chunks = []
    for chunk in models:
        while hasattr(chunk, "module"):
            chunk = chunk.module
        chunks.append(chunk)
    return chunks


def wrap(models, kind, **ddp_settings):
    """Wrap each chunk in "float16", "ddp" (Megatron's) or "torch_ddp"; "float16+ddp" nests them."""
    for name in kind.split("+"):
        models = [_WRAPPERS[name](chunk, **ddp_settings) for chunk in models]
    return models


def _settings(chunk):
    (bare,) = unwrap([chunk])
    return getattr(bare, "megatron_config", bare.config)  # verl's old modules have two configs


def _float16(chunk, **_):
    config = _settings(chunk)
    assert config.bf16 or config.fp16, "build the model with a 16-bit dtype"
    # The wrapper rounds router biases; a trainer loads them afterwards, so they keep every bit.
    biases = [(m, m.expert_bias) for m in chunk.modules() if hasattr(m, "expert_bias")]
    wrapped = Float16Module(config, chunk)
    for router, bias in biases:
        router.expert_bias = bias
    return wrapped


def _ddp(chunk, **settings):
    config = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True, **settings})
    return DistributedDataParallel(_settings(chunk), config, chunk)


def _torch_ddp(chunk, **_):
    # Its first broadcast would overwrite the experts of other data-parallel ranks.
    group = mpu.get_data_parallel_group()
    return torch.nn.parallel.DistributedDataParallel(chunk, process_group=group, init_sync=False)


_WRAPPERS = {"float16": _float16, "ddp": _ddp, "torch_ddp": _torch_ddp}


def sharded_state(chunk):
    """Megatron's own account of where each of a bare chunk's tensors belongs."""
    group = mpu.get_data_parallel_group(with_context_parallel=True)
    return chunk.sharded_state_dict(metadata={"dp_cp_group": group})


def assign(chunk, values):
    """Copy tensors in by `state_dict` name; unlike `load_state_dict`, this reaches adapters."""
    targets = chunk.state_dict(keep_vars=True)
    with torch.no_grad():
        for name, value in values.items():
            if isinstance(targets.get(name), torch.Tensor):
                targets[name].copy_(value)


def randomize(models, seed=0, only=""):
    """Give random values to every tensor whose name contains `only`, and return `models`.

    Values depend on the seed and the place in the global tensor, so replicas and tied copies
    agree, and one seed is the same model at every layout.
    """
    for chunk in unwrap(models):
        state = {
            name: copy.copy(entry)
            for name, entry in sharded_state(chunk).items()
            if only in name and isinstance(entry, ShardedTensor | ShardedTensorFactory)
        }
        factories = {k: v for k, v in state.items() if isinstance(v, ShardedTensorFactory)}
        apply_factories(state)
        dict_list_map_inplace(lambda shard: _random_shard(shard, seed), state)
        assign(chunk, apply_factory_merges(state, factories))
    return models


def _random_shard(shard, seed):
    # Each layer and expert is drawn on its own, whether Megatron holds them apart or grouped.
    shape = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    box = [range(start, start + size) for start, size in zip(shard.global_offset, shape)]
    stacked = max(shard.prepend_axis_num, len(shape) - 2)
    parts = []
    for index in itertools.product(*box[:stacked]):
        generator = torch.Generator().manual_seed(
            zlib.crc32(f"{seed} {shard.key} {index}".encode())
        )
        whole = torch.randn(shard.global_shape[stacked:], generator=generator)
        part = whole[tuple(slice(axis.start, axis.stop) for axis in box[stacked:])]
        # These scales keep activations near one, so that every tensor shows in the logits.
        if whole.ndim > 1:
            parts.append(part * whole.shape[-1] ** -0.5)
        else:
            parts.append(part * 0.2 + ("norm" in shard.key))
    return torch.stack(parts).view(shard.local_shape).to(shard.dtype)


@torch.no_grad()
def logits(models, input_ids, mtp=False):
    """Float32 `[batch, sequence, vocabulary or 1]` on every rank, without vocabulary padding.

    With `mtp`, those of the last multi-token-prediction layer instead.
    """
    assert mpu.get_context_parallel_world_size() == 1, "local attention cannot run under CP"
    group = mpu.get_pipeline_model_parallel_group()
    carried = [None]
    for chunk in unwrap(models):
        for rank in dist.get_process_group_ranks(group):
            if rank == dist.get_rank():
                carried = [_run_chunk(chunk, input_ids, carried[0], mtp)]
            dist.broadcast_object_list(carried, src=rank, group=group)
    return carried[0]


def positions(input_ids):
    return torch.arange(input_ids.shape[1]).expand_as(input_ids)


def _run_chunk(chunk, input_ids, hidden, mtp):
    training = chunk.training
    chunk.eval()
    chunk.set_input_tensor(hidden)
    try:
        if not chunk.post_process:
            return chunk(input_ids, positions(input_ids), None)
        # With MTP the model demands labels and returns only a loss, so listen at the head.
        outputs = []
        labels = input_ids if chunk.config.mtp_num_layers else None
        with chunk.output_layer.register_forward_hook(lambda *io: outputs.append(io[2][0].clone())):
            chunk(input_ids, positions(input_ids), None, labels=labels)
    finally:
        chunk.train(training)
    output = outputs[-2 if mtp else -1]
    if not isinstance(chunk.output_layer, ValueHead):
        output = gather_from_tensor_model_parallel_region(output)[..., : chunk.unpadded_vocab_size]
    return output.transpose(0, 1).float().contiguous()
