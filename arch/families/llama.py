"""Llama, written out in full. Every other family is derived from it."""

from unshard.arch import Embedding, FusedQKV, GateUp, Head, Linear, Norm, Spec

LLAMA = Spec(
    name="llama",
    classes="Llama",
    defaults={
        "num_key_value_heads": None,
        "head_dim": None,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "rope_scaling": None,
    },
    values={
        "num_key_value_heads": "num_key_value_heads or num_attention_heads",
        "head_dim": "head_dim or hidden_size // num_attention_heads",
        "rotary_share": 1.0,
        "rotary_dim": "int(head_dim * rotary_share)",
        "qkv_bias": "attention_bias",
        "o_bias": "attention_bias",
        "qk_norm": False,
        "window": "None",
        "dense": True,
    },
    model=(
        Embedding(megatron="embedding.word_embeddings", hf="model.embed_tokens"),
        Norm(megatron="decoder.final_layernorm", hf="model.norm"),
        Head(megatron="output_layer", hf="lm_head"),
    ),
    layer=(
        Norm(megatron="input_layernorm", hf="input_layernorm"),
        FusedQKV(
            megatron="self_attention.linear_qkv",
            q="self_attn.q_proj",
            k="self_attn.k_proj",
            v="self_attn.v_proj",
            bias="qkv_bias",
        ),
        *(
            Norm(
                megatron=f"self_attention.{part}_layernorm",
                hf=f"self_attn.{part}_norm",
                width="head_dim",
                per_head=True,
                when="qk_norm",
            )
            for part in "qk"
        ),
        Linear(
            megatron="self_attention.linear_proj",
            hf="self_attn.o_proj",
            shape=("hidden_size", "num_attention_heads * head_dim"),
            bias="o_bias",
        ),
        Norm(megatron="pre_mlp_layernorm", hf="post_attention_layernorm"),
        GateUp(
            megatron="mlp.linear_fc1",
            gate="mlp.gate_proj",
            up="mlp.up_proj",
            bias="mlp_bias",
            when="dense",
        ),
        Linear(
            megatron="mlp.linear_fc2",
            hf="mlp.down_proj",
            shape=("hidden_size", "intermediate_size"),
            bias="mlp_bias",
            when="dense",
        ),
    ),
    settings={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "hidden_act": "activation",
        "rms_norm_eps": "layernorm_epsilon",
        "rope_theta": "rotary_base",
        "rope_scaling": "rope_scaling",
        "tie_word_embeddings": "share_embeddings_and_output_weights",
    },
    expects={
        "normalization": "'RMSNorm'",
        "position_embedding_type": "'rope'",
        "rotary_percent": "rotary_share",
        "gated_linear_unit": True,
        "add_qkv_bias": "qkv_bias",
        "add_bias_linear": "o_bias",
        "qk_layernorm": "qk_norm",
        "window_size": "window",
        "softmax_scale": "None",
        "softmax_type": "'vanilla'",
        "num_moe_experts": 0,
        "multi_latent_attention": False,
        "attention_output_gate": False,
        "apply_residual_connection_post_layernorm": False,
        "qk_l2_norm": False,
        "no_rope_freq": "None",
        "glu_linear_offset": 0,
        "activation_func_clamp_value": "None",
        "use_mup": False,
    },
    from_run={
        "intermediate_size": "ffn_hidden_size",
        "max_position_embeddings": "max_position_embeddings",
        "attention_bias": "add_bias_linear",
        "mlp_bias": "add_bias_linear",
    },
)

FAMILIES = (LLAMA,)
