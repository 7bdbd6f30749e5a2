"""DeepSeek-V3 and R1: multi-head latent attention, and sigmoid-routed experts."""

from unshard.arch.language.rules import Linear, Norm
from unshard.arch.moe import SIGMOID_MOE

H, Q, KV = "hidden_size", "q_lora_rank", "kv_lora_rank"


def _linear(megatron: str, hf: str, rows: str, columns: str, when: str = "True") -> Linear:
    megatron, hf = f"self_attention.linear_{megatron}", f"self_attn.{hf}"
    return Linear(megatron=megatron, hf=hf, shape=(rows, columns), when=when)


DEEPSEEK_V3 = SIGMOID_MOE.derive(
    "deepseek_v3",
    classes="DeepseekV3",
    without=("self_attention.linear_qkv", "head_dim", "num_key_value_heads", "rotary_percent"),
    defaults={
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "rope_interleave": True,
    },
    values={
        "q_width": "num_attention_heads * (qk_nope_head_dim + qk_rope_head_dim)",
        "kv_width": "num_attention_heads * (qk_nope_head_dim + v_head_dim)",
    },
    layer=(
        _linear("q_proj", "q_proj", "q_width", H, when=f"not {Q}"),
        _linear("q_down_proj", "q_a_proj", Q, H, when=Q),
        Norm(megatron="self_attention.q_layernorm", hf="self_attn.q_a_layernorm", width=Q, when=Q),
        _linear("q_up_proj", "q_b_proj", "q_width", Q, when=Q),
        _linear("kv_down_proj", "kv_a_proj_with_mqa", f"{KV} + qk_rope_head_dim", H),
        Norm(megatron="self_attention.kv_layernorm", hf="self_attn.kv_a_layernorm", width=KV),
        _linear("kv_up_proj", "kv_b_proj", "kv_width", KV),
        _linear("proj", "o_proj", H, "num_attention_heads * v_head_dim"),
    ),
    settings={
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
    },
    expects={"multi_latent_attention": True, "qk_layernorm": True},
    from_run={Q: Q, KV: KV, "num_key_value_heads": "num_attention_heads"},
    needs={
        "rope_interleave": "Megatron's latent attention pairs adjacent rotary channels",
        "not attention_bias": "Megatron's latent attention has no biases",
    },
)
