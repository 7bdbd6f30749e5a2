"""The models that are benchmarked: their configs, their tensors' shapes, and their values."""

import math

import numpy as np
import torch

LORA_RANK = 32
LORA_ALPHA = 64
_WINDOW_STARTS = 1 << 22


def qwen2(layers, hidden, ffn, heads, kv_heads, vocab, tied=True):
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
    }


def deepseek_v3(layers, dense_layers, experts):
    """DeepSeek-V3's structure at tiny widths: all of the bookkeeping and none of the bytes."""
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": layers,
        "first_k_dense_replace": dense_layers,
        "n_routed_experts": experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "hidden_size": 32,
        "intermediate_size": 40,
        "moe_intermediate_size": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 10,
        "vocab_size": 64,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }


def gpt_oss(layers, width, experts):
    """HF keeps its experts transposed, with gate and up interleaved."""
    return qwen2(layers, width, width, 8, 2, 1024, tied=False) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "head_dim": width // 8,
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "sliding_window": 128,
        "attention_bias": True,
    }


CONFIGS = {
    "full": {
        "1.5b": qwen2(28, 1536, 8960, 12, 2, 151936),
        "0.5b": qwen2(24, 896, 4864, 14, 2, 151936, tied=False),
        "gpt-oss": gpt_oss(2, 2880, 16),
        # Qwen2.5-14B's widths, so that single tensors grow too, and not only their number.
        "15b": qwen2(50, 5120, 13824, 40, 8, 152064, tied=False),
        "narrow": qwen2(28, 256, 512, 4, 2, 1000),
        "deepseek": deepseek_v3(61, 3, 256),
    },
    "tiny": {
        "1.5b": qwen2(2, 96, 160, 12, 2, 256),
        "0.5b": qwen2(2, 64, 96, 4, 2, 256, tied=False),
        "gpt-oss": gpt_oss(2, 64, 4),
        "15b": qwen2(5, 160, 320, 40, 8, 512, tied=False),
        "narrow": qwen2(1, 32, 48, 4, 2, 300),
        "deepseek": deepseek_v3(4, 1, 32),
    },
}


def _mlp(prefix, hidden, width):
    return {
        f"{prefix}.gate_proj.weight": (width, hidden),
        f"{prefix}.up_proj.weight": (width, hidden),
        f"{prefix}.down_proj.weight": (hidden, width),
    }


def _qwen2_layer(config, _index):
    hidden = config["hidden_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {}
    for part, rows in {"q": hidden, "k": kv, "v": kv}.items():
        shapes[f"self_attn.{part}_proj.weight"] = (rows, hidden)
        shapes[f"self_attn.{part}_proj.bias"] = (rows,)
    shapes["self_attn.o_proj.weight"] = (hidden, hidden)
    return shapes | _mlp("mlp", hidden, config["intermediate_size"])


def _deepseek_layer(config, index):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = {
        "self_attn.q_a_proj.weight": (q_rank, hidden),
        "self_attn.q_a_layernorm.weight": (q_rank,),
        "self_attn.q_b_proj.weight": (heads * (nope + rope), q_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_rank + rope, hidden),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
        "self_attn.kv_b_proj.weight": (heads * (nope + value), kv_rank),
        "self_attn.o_proj.weight": (hidden, heads * value),
    }
    if index < config["first_k_dense_replace"]:
        return shapes | _mlp("mlp", hidden, config["intermediate_size"])
    experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
    shapes["mlp.gate.weight"] = (experts, hidden)
    shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    for expert in range(experts):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden, width)
    return shapes | _mlp("mlp.shared_experts", hidden, width)


def _gpt_oss_layer(config, index):
    width, experts = config["hidden_size"], config["num_local_experts"]
    shapes = {n: shape for n, shape in _qwen2_layer(config, index).items() if "mlp" not in n}
    return shapes | {
        "self_attn.o_proj.bias": (width,),
        "self_attn.sinks": (config["num_attention_heads"],),
        "mlp.router.weight": (experts, width),
        "mlp.router.bias": (experts,),
        "mlp.experts.gate_up_proj": (experts, width, 2 * width),
        "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
        "mlp.experts.down_proj": (experts, width, width),
        "mlp.experts.down_proj_bias": (experts, width),
    }


def hf_shapes(config):
    """Name to shape, for every tensor of the model as it is on the Hub."""
    hidden = config["hidden_size"]
    layers = {"qwen2": _qwen2_layer, "deepseek_v3": _deepseek_layer, "gpt_oss": _gpt_oss_layer}
    layer = layers[config["model_type"]]
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        for name, shape in (layer(config, index) | norms).items():
            shapes[f"model.layers.{index}.{name}"] = shape
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def parameter_count(config):
    return sum(map(math.prod, hf_shapes(config).values()))


def _random_values(count, dtype):
    """Random signs and mantissas, with magnitudes from 2**-7 to 2**-3, as trained weights have."""
    shift = 8 * (dtype.itemsize - 2)
    words = np.random.default_rng(0).bit_generator.random_raw(count * dtype.itemsize // 8 + 1)
    bits = words.view(f"u{dtype.itemsize}")
    bits &= ~bits.dtype.type(0x7E00 << shift)
    bits |= 0x3C00 << shift
    return torch.from_numpy(bits.view(np.uint8)).view(dtype)


class Weights:
    """The truth: every tensor of a model, in about the memory of its largest one.

    Each tensor is a window on one run of random values, and no two windows start at the same
    place, so a block that lands in the wrong tensor or at the wrong offset does not compare equal.
    """

    def __init__(self, config, dtype=torch.bfloat16, lora=False):
        self.config, self.dtype = config, dtype
        self.names = list(shapes := hf_shapes(config))
        self.adapted = {name for name in shapes if lora and name.endswith("_proj.weight")}
        for name in sorted(self.adapted):
            rows, columns = shapes[name]
            shapes |= {f"{name}:A": (LORA_RANK, columns), f"{name}:B": (rows, LORA_RANK)}
        starts = np.random.default_rng(1).choice(_WINDOW_STARTS, len(shapes), replace=False)
        self._shapes, self._starts = shapes, dict(zip(shapes, starts.tolist()))
        self._values = _random_values(max(map(math.prod, shapes.values())) + _WINDOW_STARTS, dtype)

    def __getitem__(self, name):
        shape, start = self._shapes[name], self._starts[name]
        tensor = self._values[start : start + math.prod(shape)].view(shape)
        return tensor.float() if name.endswith("e_score_correction_bias") else tensor

    def adapter(self, name):
        """LoRA's A and B for the weight `name`."""
        return self[f"{name}:A"], self[f"{name}:B"]

    def merged(self, name):
        if name not in self.adapted:
            return self[name]
        a, b = self.adapter(name)
        update = LORA_ALPHA / LORA_RANK * (b.float() @ a.float())
        return (self[name].float() + update).to(self.dtype)
