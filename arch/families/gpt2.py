"""GPT-2, which is what Megatron-LM builds by default. HF stores its matrices as `[in, out]`."""

from unshard.arch import Direct, Embedding, FusedQKV, Head, Linear, Norm, Rule
from unshard.arch.families.llama import LLAMA


def _linear(megatron: str, hf: str, rows: str, columns: str) -> Rule:
    return Linear(megatron=megatron, hf=hf, shape=(rows, columns), bias=True, transposed=True)


_QKV = "attn.c_attn"
_LLAMAS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)

GPT2 = LLAMA.derive(
    "gpt2",
    classes="GPT2",
    class_names={"lm": "GPT2LMHeadModel"},
    without=(
        *_LLAMAS,
        "hidden_act",
        "rms_norm_eps",
        "rope_theta",
        "rope_scaling",
        "rotary_percent",
        *LLAMA.from_run,
    ),
    defaults={
        "n_inner": None,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    values={
        **dict(zip(_LLAMAS, ("n_layer", "n_embd", "n_head", "n_head", "n_embd // n_head"))),
        "inner": "n_inner or 4 * n_embd",
        "attention_bias": True,
        "rotary_dim": 0,
    },
    model=(
        Embedding(megatron="embedding.word_embeddings", hf="transformer.wte"),
        Direct(
            megatron="embedding.position_embeddings.weight",
            hf="transformer.wpe.weight",
            shape=("n_positions", "n_embd"),
            cut="replicated",
        ),
        Norm(megatron="decoder.final_layernorm", hf="transformer.ln_f", bias=True),
        Head(megatron="output_layer", hf="lm_head", token_score="classifier"),
    ),
    layer_prefix="transformer.h",
    layer=(
        Norm(megatron="input_layernorm", hf="ln_1", bias=True),
        FusedQKV(
            megatron="self_attention.linear_qkv", q=_QKV, k=_QKV, v=_QKV, bias=True, transposed=True
        ),
        _linear("self_attention.linear_proj", "attn.c_proj", "n_embd", "n_embd"),
        Norm(megatron="pre_mlp_layernorm", hf="ln_2", bias=True),
        _linear("mlp.linear_fc1", "mlp.c_fc", "inner", "n_embd"),
        _linear("mlp.linear_fc2", "mlp.c_proj", "n_embd", "inner"),
    ),
    # Old files hold the causal mask, and a decoder may attend to an encoder.
    hf_only=("*.attn.bias", "*.attn.masked_bias", "*.crossattention.*", "*.ln_cross_attn.*"),
    settings={
        "n_layer": "num_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "activation_function": "activation",
        "layer_norm_epsilon": "layernorm_epsilon",
    },
    expects={
        "normalization": "'LayerNorm'",
        "position_embedding_type": "'learned_absolute'",
        "gated_linear_unit": False,
        "num_query_groups": "n_head",
        "kv_channels": "head_dim",
    },
    from_run={"n_inner": "ffn_hidden_size", "n_positions": "max_position_embeddings"},
    needs={
        "scale_attn_weights and not scale_attn_by_inverse_layer_idx": (
            "Megatron scales its scores by the head's size alone"
        )
    },
)

FAMILIES = (GPT2,)
