"""A tiny config for each family, on which transformers and Megatron compute the same function.

Sizes divide for TP=2, EP=2, ETP=2 and PP=2 x VPP=2, and widths differ so that a mix-up shows.
"""

import copy
from typing import NamedTuple

_BASE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 6,
    "hidden_act": "silu",
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
# Qwen2's configs have no head_dim: it is always hidden_size / heads.
_QWEN2_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": ...}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
_DEEPSEEK = {
    **_SIGMOID_EXPERTS,
    "num_attention_heads": 4,
    "head_dim": ...,
    "q_lora_rank": 22,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "attention_bias": False,
}


def _config(model_type, prefix, **fields):
    """`...` removes a field."""
    config = {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"], **_BASE}
    return copy.deepcopy({k: v for k, v in (config | fields).items() if v is not ...})


TINY = {
    "llama": _config("llama", "Llama", attention_bias=False, mlp_bias=False),
    "llama_bias": _config(
        "llama",
        "Llama",
        attention_bias=True,
        mlp_bias=True,
        rope_theta=500000.0,
        rope_scaling=_LLAMA3_ROPE,
        max_position_embeddings=65536,
    ),
    "mistral": _config("mistral", "Mistral", sliding_window=5),
    "qwen2": _config("qwen2", "Qwen2", **_QWEN2_HEADS),
    "qwen3": _config("qwen3", "Qwen3", attention_bias=False),
    "mixtral": _config(
        "mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2, sliding_window=None
    ),
    "qwen2_moe": _config(
        "qwen2_moe",
        "Qwen2Moe",
        **_QWEN2_HEADS,
        **_QWEN_EXPERTS,
        shared_expert_intermediate_size=28,
        norm_topk_prob=False,
    ),
    "qwen3_moe": _config(
        "qwen3_moe", "Qwen3Moe", **_QWEN_EXPERTS, norm_topk_prob=True, attention_bias=False
    ),
    "deepseek_v3": _config("deepseek_v3", "DeepseekV3", **_DEEPSEEK),
    "deepseek_v3_no_q_lora": _config(
        "deepseek_v3", "DeepseekV3", **_DEEPSEEK | {"q_lora_rank": None}
    ),
    "kimi_k2": _config(
        "kimi_k2",
        "DeepseekV3",
        **_DEEPSEEK,
        rope_scaling={**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "glm4_moe": _config(
        "glm4_moe",
        "Glm4Moe",
        **_SIGMOID_EXPERTS,
        head_dim=20,
        partial_rotary_factor=0.5,
        attention_bias=True,
        use_qk_norm=True,
    ),
    "gpt_oss": _config(
        "gpt_oss",
        "GptOss",
        num_local_experts=4,
        num_experts_per_tok=2,
        attention_bias=True,
        sliding_window=5,
        layer_types=["sliding_attention", "full_attention"] * 2,
        swiglu_limit=7.0,
        rope_scaling={**_YARN, "truncate": False},
    ),
}


class Plain(NamedTuple):
    """A family that no bridge has, and that Megatron-LM builds from its flags."""

    config: dict
    like: str
    """The `model_type` whose Megatron model it is, but for `settings`."""
    settings: dict = {}  # noqa: RUF012
    """`activation_func` is named by text."""


_LLAMA4_TEXT = _config(
    "llama4_text",
    "Llama4",
    num_local_experts=4,
    num_experts_per_tok=1,
    intermediate_size_mlp=44,
    interleave_moe_layer_step=2,
    # Megatron's own layers would norm Q and K even where there is no rotary.
    use_qk_norm=False,
)
_LLAMA4_SETTINGS = {
    "rotary_interleaved": True,
    "no_rope_freq": 4,
    "moe_layer_freq": [0, 1, 0, 1],
    "moe_router_score_function": "sigmoid",
    "moe_router_pre_softmax": True,
    "moe_apply_probs_on_input": True,
    "moe_shared_expert_intermediate_size": 44,
}
_MISTRAL4_ROPE = _YARN | {
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
    "partial_rotary_factor": 0.4,
}
_UNGATED = {"gated_linear_unit": False}
BY_LOGITS = {
    "arcee": Plain(
        _config("arcee", "Arcee", hidden_act="relu2"),
        "llama",
        _UNGATED | {"activation_func": "squared_relu"},
    ),
    "glm": Plain(
        _config("glm", "Glm", head_dim=8, partial_rotary_factor=0.5, attention_bias=True),
        "llama",
        {"rotary_interleaved": True},
    ),
    "granite": Plain(
        _config("granite", "Granite", **_QWEN2_HEADS, attention_multiplier=0.3),
        "llama",
        {"softmax_scale": 0.3},
    ),
    "granitemoe": Plain(
        _config("granitemoe", "GraniteMoe", **_QWEN2_HEADS, attention_multiplier=0.3)
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "mixtral",
        {"softmax_scale": 0.3},
    ),
    "mistral4": Plain(
        _config("mistral4", "Mistral4", **_DEEPSEEK | {"first_k_dense_replace": 0})
        | {"max_position_embeddings": 256, "rope_scaling": _MISTRAL4_ROPE},
        "deepseek_v3",
        {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False},
    ),
    "llama4_text": Plain(_LLAMA4_TEXT, "mixtral", _LLAMA4_SETTINGS),
    "phi3": Plain(
        _config("phi3", "Phi3", **_QWEN2_HEADS, sliding_window=5, partial_rotary_factor=0.5),
        "mistral",
    ),
    "sarvam_mla": Plain(
        _config("sarvam_mla", "SarvamMLA", **_DEEPSEEK | {"q_lora_rank": None}), "deepseek_v3"
    ),
    "seed_oss": Plain(_config("seed_oss", "SeedOss", attention_bias=True), "llama"),
    "smollm3": Plain(
        _config("smollm3", "SmolLM3", **_QWEN2_HEADS, no_rope_layer_interval=2),
        "llama",
        {"no_rope_freq": 2},
    ),
    "solar_open": Plain(
        _config("solar_open", "SolarOpen", **_SIGMOID_EXPERTS | {"first_k_dense_replace": 0})
        | {"partial_rotary_factor": 1.0},
        "glm4_moe",
    ),
    "starcoder2": Plain(
        _config("starcoder2", "Starcoder2", hidden_act="gelu_pytorch_tanh", norm_epsilon=1e-6)
        | {"sliding_window": 5},
        "mistral",
        _UNGATED
        | {"activation_func": "fast_gelu", "normalization": "LayerNorm", "add_bias_linear": True},
    ),
}


def hf_config(config):
    """The transformers config object for a config dict."""
    from transformers import AutoConfig

    fields = copy.deepcopy(config)
    model_type = fields.pop("model_type")
    # Kimi-K2 ships its own copy of DeepSeek-V3's code; transformers has only the original.
    return AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(model_type, model_type), **fields)


def hf_model(config, seed=0):
    """The float32 model that `architectures` names, with random norms and biases too."""
    import torch
    import transformers

    settings = hf_config(config)
    settings._attn_implementation = "eager"
    settings._experts_implementation = "eager"  # the grouped kernel needs aligned widths
    model = getattr(transformers, config["architectures"][0])(settings).float().eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        # These scales keep activations near one, so that every tensor shows in the logits.
        if tensor.ndim > 1:
            tensor.copy_(values * config["hidden_size"] ** -0.5)
        else:
            tensor.copy_(values * 0.2 + ("norm" in name))
    return model
