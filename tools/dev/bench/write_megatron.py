"""Megatron checkpoints, cut as megatron-core cuts them and written by PyTorch's own writers."""

import io
import json
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint import FileSystemWriter, metadata, planner

ROWS, COLUMNS, REPLICATED = 0, 1, None

_ATTENTION = {
    "qwen2": {
        "linear_qkv.layer_norm_weight": ("input_layernorm.weight", REPLICATED),
        "linear_proj.weight": ("self_attn.o_proj.weight", COLUMNS),
    },
    "deepseek_v3": {
        "linear_q_down_proj.weight": ("self_attn.q_a_proj.weight", REPLICATED),
        "linear_q_up_proj.layer_norm_weight": ("self_attn.q_a_layernorm.weight", REPLICATED),
        "linear_q_up_proj.weight": ("self_attn.q_b_proj.weight", ROWS),
        "linear_kv_down_proj.weight": ("self_attn.kv_a_proj_with_mqa.weight", REPLICATED),
        "linear_kv_up_proj.layer_norm_weight": ("self_attn.kv_a_layernorm.weight", REPLICATED),
        "linear_kv_up_proj.weight": ("self_attn.kv_b_proj.weight", ROWS),
        "linear_proj.weight": ("self_attn.o_proj.weight", COLUMNS),
    },
}


@dataclass
class Parameter:
    """One megatron-core parameter, whole. A gated one has two `parts`, each cut on its own."""

    key: str
    parts: list
    axis: int | None
    layer: int | None = None
    expert: int | None = None

    def shards(self, tp, rank):
        """(offsets in the whole parameter, tensor) for each part that `rank` holds."""
        for number, part in enumerate(self.parts):
            offsets = [number * len(part)] + [0] * (part.ndim - 1)
            if self.axis is REPLICATED:
                yield offsets, part
            else:
                size = part.shape[self.axis] // tp
                offsets[self.axis] += rank * size
                yield offsets, part.narrow(self.axis, rank * size, size)


def _mlp(key, weights, hf, layer, expert=None):
    gate, up, down = (weights[f"{hf}.{part}_proj.weight"] for part in ("gate", "up", "down"))
    yield Parameter(f"{key}.linear_fc1.weight", [gate, up], ROWS, layer, expert)
    yield Parameter(f"{key}.linear_fc2.weight", [down], COLUMNS, layer, expert)


def _layer(weights, layer):
    config, hf = weights.config, f"model.layers.{layer}"

    def direct(key, name, axis=REPLICATED):
        return Parameter(key, [weights[f"{hf}.{name}"]], axis, layer)

    for key, (name, axis) in _ATTENTION[config["model_type"]].items():
        yield direct(f"self_attention.{key}", name, axis)
    if config["model_type"] == "qwen2":
        for kind in ("weight", "bias"):
            qkv = [weights[f"{hf}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            groups = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in qkv]
            fused = torch.cat(groups, 1).flatten(0, 1)
            yield Parameter(f"self_attention.linear_qkv.{kind}", [fused], ROWS, layer)
    else:
        yield direct("input_layernorm.weight", "input_layernorm.weight")
    if layer < config.get("first_k_dense_replace", config["num_hidden_layers"]):
        yield direct("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight")
        yield from _mlp("mlp", weights, f"{hf}.mlp", layer)
        return
    yield direct("pre_mlp_layernorm.weight", "post_attention_layernorm.weight")
    yield direct("mlp.router.weight", "mlp.gate.weight")
    yield direct("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias")
    yield from _mlp("mlp.shared_experts", weights, f"{hf}.mlp.shared_experts", layer)
    for expert in range(config["n_routed_experts"]):
        yield from _mlp("mlp.experts.experts", weights, f"{hf}.mlp.experts.{expert}", layer, expert)


def _parameters(weights):
    embedding = weights["model.embed_tokens.weight"]
    yield Parameter("embedding.word_embeddings.weight", [embedding], ROWS)
    for layer in range(weights.config["num_hidden_layers"]):
        yield from _layer(weights, layer)
    yield Parameter("decoder.final_layernorm.weight", [weights["model.norm.weight"]], REPLICATED)
    if not weights.config["tie_word_embeddings"]:
        yield Parameter("output_layer.weight", [weights["lm_head.weight"]], ROWS)


def _unstacked_key(parameter):
    prefix = "" if parameter.layer is None else f"decoder.layers.{parameter.layer}."
    return prefix + parameter.key


def write_mp_rank(weights, folder, tp):
    """verl's `model/mp_rank_TT/model.pt`, with one rank's share in memory at a time."""
    for rank in range(tp):
        state = {
            _unstacked_key(parameter): torch.cat([t for _, t in parameter.shards(tp, rank)])
            for parameter in _parameters(weights)
        }
        path = folder / "model" / f"mp_rank_{rank:02d}" / "model.pt"
        path.parent.mkdir(parents=True)
        torch.save([state], path)
        del state


def _stacking(parameter, config):
    """The `torch_dist` key, and the (index, length) of each axis put before the tensor's own."""
    if parameter.expert is not None:
        return _unstacked_key(parameter), [(parameter.expert, config["n_routed_experts"])]
    # Dense and expert layers in one model cannot be stacked.
    if parameter.layer is None or "first_k_dense_replace" in config:
        return _unstacked_key(parameter), []
    return f"decoder.layers.{parameter.key}", [(parameter.layer, config["num_hidden_layers"])]


def _rank_chunks(weights, tp, ep, rank):
    """(write item, tensor) for every chunk that `rank` saves."""
    for parameter in _parameters(weights):
        if parameter.expert is None:
            group = 0
        else:
            group = parameter.expert * ep // weights.config["n_routed_experts"]
        if group != rank // tp or (parameter.axis is REPLICATED and rank % tp):
            continue
        key, stack = _stacking(parameter, weights.config)
        rows, *columns = parameter.parts[0].shape
        size = torch.Size([*(length for _, length in stack), rows * len(parameter.parts), *columns])
        for offsets, tensor in parameter.shards(tp, rank % tp):
            corner = torch.Size([*(index for index, _ in stack), *offsets])
            chunk = tensor[(None,) * len(stack)]
            data = planner.TensorWriteData(
                metadata.ChunkStorageMetadata(corner, chunk.shape),
                metadata.TensorProperties(chunk.dtype),
                size,
            )
            index = metadata.MetadataIndex(key, corner)
            item = planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
            yield item, chunk
        # Every linear has one of these; only the experts' are numerous enough to cost time.
        if parameter.expert is not None and rank % tp == 0:
            shard = "shard_{}_{}".format(*stack[0])
            index = metadata.MetadataIndex(f"{key.removesuffix('weight')}_extra_state/{shard}")
            yield planner.WriteItem(index, planner.WriteItemType.BYTE_IO), None


class _Chunks(dict):
    """All that PyTorch's writer asks of a planner."""

    def resolve_data(self, item):
        if item.tensor_data:
            return self[item.index].clone(memory_format=torch.contiguous_format)
        torch.save([None], buffer := io.BytesIO())
        return buffer


def write_torch_dist(weights, folder, tp, ep=1):
    """verl's `dist_ckpt/`. One process plays each rank in turn, which needs no process group."""
    folder = folder / "dist_ckpt"
    writer = FileSystemWriter(folder, thread_count=2, sync_files=False)
    writer.set_up_storage_writer(True)
    chunks, plans, entries = _Chunks(), [], {}
    for rank in range(tp * ep):
        items = []
        for item, chunk in _rank_chunks(weights, tp, ep, rank):
            if data := item.tensor_data:
                empty = metadata.TensorStorageMetadata(data.properties, data.size, [])
                entries.setdefault(item.index.fqn, empty).chunks.append(data.chunk)
            else:
                entries[item.index.fqn] = metadata.BytesStorageMetadata()
            chunks[item.index] = chunk
            items.append(item)
        plans.append(writer.prepare_local_plan(planner.SavePlan(items)))
    results = [writer.write_data(plan, chunks).wait() for plan in writer.prepare_global_plan(plans)]
    writer.finish(metadata.Metadata(entries), results)
    torch.save({}, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    (folder / "metadata.json").write_text(json.dumps(backends))
