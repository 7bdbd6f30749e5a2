"""The plain way to convert a Qwen2 `torch_dist` checkpoint: `torch_peer.py SRC DST`.

PyTorch's own loader, views wherever they will do, then `save_file`. It builds no model and imports
neither Megatron nor transformers, so it is the least that a converter on that loader can cost.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_IN_LAYERS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}


def load(folder):
    reader = dcp.FileSystemReader(folder)
    entries = reader.read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def hf_layer(state, index, config):
    def own(key):
        return state[f"decoder.layers.{key}"][index]

    tensors = {name: own(key) for key, name in _IN_LAYERS.items()}
    gate, up = own("mlp.linear_fc1.weight").chunk(2)
    tensors |= {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up}
    groups, hidden = config["num_key_value_heads"], config["hidden_size"]
    head = hidden // config["num_attention_heads"]
    for kind in ("weight", "bias"):
        grouped = own(f"self_attention.linear_qkv.{kind}").unflatten(0, (groups, -1))
        for part, rows in zip("qkv", grouped.split([hidden // groups, head, head], 1)):
            tensors[f"self_attn.{part}_proj.{kind}"] = rows.flatten(0, 1).contiguous()
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def main(source, output):
    config = json.loads((source / "huggingface" / "config.json").read_text())
    state = load(source / "dist_ckpt")
    tensors = {name: state[key] for key, name in _OUTSIDE_LAYERS.items() if key in state}
    for index in range(config["num_hidden_layers"]):
        tensors |= hf_layer(state, index, config)
    shutil.copytree(source / "huggingface", output)
    save_file(tensors, output / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
