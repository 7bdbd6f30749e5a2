"""The live baseline, which works as verl's saver does, and the sharding that it undoes.

For each tensor it broadcasts the shape as an object, broadcasts each TP shard to the whole
model-parallel group, clones it, and concatenates on rank 0.
"""

import re

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

_ENDS = {
    "embedding.word_embeddings.weight": ["model.embed_tokens.weight"],
    "decoder.final_layernorm.weight": ["model.norm.weight"],
}
_LAYER = {
    "input_layernorm.weight": ["input_layernorm.weight"],
    "self_attention.linear_qkv.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "self_attention.linear_qkv.bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj.weight"],
    "pre_mlp_layernorm.weight": ["post_attention_layernorm.weight"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.linear_fc2.weight": ["mlp.down_proj.weight"],
}


def _stage(stage, config):
    """Each parameter of one of two stages, with the HF tensors in it."""
    layers = config["num_hidden_layers"] // 2
    return dict([list(_ENDS.items())[stage]]) | {
        f"decoder.layers.{layer}.{name}": [
            f"model.layers.{stage * layers + layer}.{part}" for part in parts
        ]
        for layer in range(layers)
        for name, parts in _LAYER.items()
    }


def _axis(name):
    return int(bool(re.search("linear_(proj|fc2)", name)))


def shards_of(name, truth):
    """This rank's part of a parameter. With one KV head to a rank, Q, K and V need no grouping."""
    tied = {"output_layer.weight": ["model.embed_tokens.weight"]}
    parts = (_stage(mpu.get_pipeline_model_parallel_rank(), truth.config) | tied)[name]
    if "norm" in name:
        return truth[parts[0]]
    rank = mpu.get_tensor_model_parallel_rank()
    return torch.cat([truth[part].chunk(2, _axis(name))[rank] for part in parts])


def broadcasting_saver(model, config):
    own, state = dict(model.named_parameters()), {}
    for stage in range(2):
        for name, parts in _stage(stage, config).items():
            sources = [2 * stage] if "norm" in name else [2 * stage, 2 * stage + 1]
            shards = _broadcast(own.get(name), sources)
            if dist.get_rank() == 0:
                state |= dict(zip(parts, _joined(name, shards, config)))
    return state


def _broadcast(parameter, sources):
    group, rank = mpu.get_model_parallel_group(), dist.get_rank()
    shape = [parameter.shape if rank == sources[0] else None]
    dist.broadcast_object_list(shape, sources[0], group)
    buffer, shards = torch.empty(shape[0], dtype=torch.bfloat16), []
    for source in sources:
        shard = parameter.data if rank == source else buffer
        dist.broadcast(shard, source, group)
        if rank == 0:
            shards.append(shard.clone())
    return shards


def _joined(name, shards, config):
    if "linear_qkv" in name:
        head = config["hidden_size"] // config["num_attention_heads"]
        split = (shard.split([len(shard) - 2 * head, head, head]) for shard in shards)
    else:
        split = (shard.chunk(2 if "linear_fc1" in name else 1) for shard in shards)
    return [torch.cat(parts, _axis(name)) for parts in zip(*split)]
