"""Writes any Megatron layout from HF tensors, with numpy and `torch.save`.

This is a second implementation that shares nothing with unshard's, and it works forwards, from
the formats' descriptions. It reaches layouts that are too many to run real Megatron for.
"""

import json
from argparse import Namespace
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    stages: tuple  # Layers in each chunk, by virtual stage and then pipeline rank.
    pp: int = 1
    tp: int = 1
    ep: int = 1
    etp: int = 1
    names: str = "local"  # Or "te", or "verl" for its old modules.
    experts: str = "sequential"  # Or "grouped" or "legacy".
    padding: int = 0
    with_args: bool = False


def hf_tensors(config, seed, labels=0):
    """Every element differs from every other, so that no misplaced one goes unseen."""
    hidden, d, width = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    q, kv = config["num_attention_heads"] * d, config["num_key_value_heads"] * d
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        own = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        for part, rows in ("q", q), ("k", kv), ("v", kv):
            own[f"self_attn.{part}_proj.weight"] = rows, hidden
            if config["model_type"] == "qwen2":
                own[f"self_attn.{part}_proj.bias"] = (rows,)
        if config["model_type"].startswith("qwen3"):
            own["self_attn.q_norm.weight"] = own["self_attn.k_norm.weight"] = (d,)
        own["self_attn.o_proj.weight"] = hidden, q
        mlps = [f"mlp.experts.{expert}" for expert in range(config.get("num_experts", 0))]
        if mlps:
            own["mlp.gate.weight"] = len(mlps), hidden
        for mlp in mlps or ["mlp"]:
            own[f"{mlp}.gate_proj.weight"] = own[f"{mlp}.up_proj.weight"] = width, hidden
            own[f"{mlp}.down_proj.weight"] = hidden, width
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes["model.norm.weight"] = (hidden,)
    if labels:
        shapes |= {"score.weight": (labels, hidden), "score.bias": (labels,)}
    elif not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = config["vocab_size"], hidden
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    values = np.random.default_rng(seed).permutation(sum(sizes)).astype(np.float32) + 1
    parts = np.split(values, np.cumsum(sizes)[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts)}


def save_rank_files(folder, config, tensors, layout):
    import torch

    for pp, tp, ep in np.ndindex(layout.pp, layout.tp, layout.ep):
        if not _rank_exists(layout, tp, ep):
            continue
        chunks = [
            {
                name: torch.from_numpy(np.ascontiguousarray(value))
                for name, value in _chunk(config, tensors, layout, stage, tp, ep).items()
            }
            for stage in range(pp, len(layout.stages), layout.pp)
        ]
        name = f"mp_rank_{tp:02}" + f"_{pp:03}" * (layout.pp > 1) + f"_{ep:03}" * (layout.ep > 1)
        (folder / "model" / name).mkdir(parents=True)
        if layout.with_args:
            saved = {f"model{n if len(chunks) > 1 else ''}": c for n, c in enumerate(chunks)}
            saved["args"] = Namespace(
                tensor_model_parallel_size=layout.tp,
                pipeline_model_parallel_size=layout.pp,
                expert_model_parallel_size=layout.ep,
                expert_tensor_parallel_size=layout.etp,
            )
            torch.save(saved, folder / "model" / name / "model_optim_rng.pt")
        else:
            torch.save(chunks, folder / "model" / name / "model.pt")
    (folder / "huggingface").mkdir()
    (folder / "huggingface" / "config.json").write_text(json.dumps(config))


def _rank_exists(layout, tp, ep):
    """Both groupings count the same ranks, TP fastest, so the grid of folders can be sparse."""
    ranks = range(np.lcm(layout.tp, layout.etp * layout.ep))
    return any((r % layout.tp, r // layout.etp % layout.ep) == (tp, ep) for r in ranks)


def _chunk(config, tensors, layout, stage, tp, ep):
    old, state = layout.names == "verl", {}

    def vocabulary(table):
        rows = -(-(len(table) + layout.padding) // layout.tp) * layout.tp
        padding = np.full((rows - len(table), table.shape[1]), -1, table.dtype)
        return np.split(np.concatenate([table, padding]), layout.tp)[tp]

    embedding = tensors["model.embed_tokens.weight"]
    if stage == 0:
        name = "model.embed_tokens" if old else "embedding.word_embeddings"
        state[f"{name}.weight"] = vocabulary(embedding)
    for local in range(layout.stages[stage]):
        prefix = f"model.layers.{sum(layout.stages[:stage]) + local}."
        own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        found = _old_layer(config, own, layout, tp) if old else _layer(config, own, layout, tp, ep)
        stack = "model" if old else "decoder"
        state |= {f"{stack}.layers.{local}.{name}": value for name, value in found.items()}
    if stage == len(layout.stages) - 1:
        norm = "model.norm" if old else "decoder.final_layernorm"
        head = "lm_head" if old else "output_layer"
        state[f"{norm}.weight"] = tensors["model.norm.weight"]
        if "score.weight" in tensors:
            state |= {f"{head}.{name}": tensors[f"score.{name}"] for name in ("weight", "bias")}
        elif "lm_head.weight" in tensors or layout.pp > 1:
            state[f"{head}.weight"] = vocabulary(tensors.get("lm_head.weight", embedding))
    return state


def _mlp(own, module, size, rank):
    gate, up = (np.split(own[f"{module}.{n}_proj.weight"], size)[rank] for n in ("gate", "up"))
    return np.concatenate([gate, up]), np.split(own[f"{module}.down_proj.weight"], size, 1)[rank]


def _layer(config, own, layout, tp, ep):
    te, groups, sparse = (
        layout.names == "te",
        config["num_key_value_heads"],
        "num_experts" in config,
    )
    first = "self_attention.linear_qkv.layer_norm_weight" if te else "input_layernorm.weight"
    second = "mlp.linear_fc1.layer_norm_weight" if te and not sparse else "pre_mlp_layernorm.weight"
    output = np.split(own["self_attn.o_proj.weight"], layout.tp, 1)[tp]
    state = {
        first: own["input_layernorm.weight"],
        second: own["post_attention_layernorm.weight"],
        "self_attention.linear_proj.weight": output,
    }
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in own:
            parts = [np.split(own[f"self_attn.{part}_proj.{kind}"], groups) for part in "qkv"]
            fused = np.concatenate([rows for group in zip(*parts) for rows in group])
            state[f"self_attention.linear_qkv.{kind}"] = np.split(fused, layout.tp)[tp]
    for part in "qk":
        if f"self_attn.{part}_norm.weight" in own:
            state[f"self_attention.{part}_layernorm.weight"] = own[f"self_attn.{part}_norm.weight"]
    if not sparse:
        fc1, fc2 = _mlp(own, "mlp", layout.tp, tp)
        return state | {"mlp.linear_fc1.weight": fc1, "mlp.linear_fc2.weight": fc2}
    state["mlp.router.weight"] = own["mlp.gate.weight"]
    count = config["num_experts"] // layout.ep
    held = [
        _mlp(own, f"mlp.experts.{ep * count + i}", layout.etp, tp % layout.etp)
        for i in range(count)
    ]
    for fc, matrices in enumerate(zip(*held), 1):
        if layout.experts == "legacy":
            shape = (config["hidden_size"], -1)[:: 1 if fc == 1 else -1]
            state[f"mlp.experts.weight{fc}"] = np.stack([m.T for m in matrices]).reshape(shape)
        elif layout.experts == "grouped":
            state |= {f"mlp.experts.linear_fc{fc}.weight{i}": m for i, m in enumerate(matrices)}
        else:
            name = "mlp.experts.local_experts.{}.linear_fc{}.weight"
            state |= {name.format(i, fc): m for i, m in enumerate(matrices)}
    return state


def _old_layer(config, own, layout, tp):
    state = {name: value for name, value in own.items() if "norm" in name}
    state["self_attn.o_proj.weight"] = np.split(own["self_attn.o_proj.weight"], layout.tp, 1)[tp]
    fc1, fc2 = _mlp(own, "mlp", layout.tp, tp)
    state |= {"mlp.gate_up_proj.weight": fc1, "mlp.down_proj.weight": fc2}
    shares = min(layout.tp, config["num_key_value_heads"])
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in own:
            q, k, v = (own[f"self_attn.{part}_proj.{kind}"] for part in "qkv")
            kv = (np.split(rows, shares)[tp * shares // layout.tp] for rows in (k, v))
            state[f"self_attn.qkv_proj.{kind}"] = np.concatenate([np.split(q, layout.tp)[tp], *kv])
    return state
