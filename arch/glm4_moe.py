"""GLM-4.5 and GLM-4.6: grouped-query attention with partial rotary, and sigmoid-routed experts."""

from unshard.arch.moe import SIGMOID_MOE

GLM4_MOE = SIGMOID_MOE.derive(
    "glm4_moe",
    classes="Glm4Moe",
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    values={"o_bias": False, "qk_norm": "use_qk_norm", "rotary_share": "partial_rotary_factor"},
    from_run={
        "attention_bias": "add_qkv_bias",
        "use_qk_norm": "qk_layernorm",
        "partial_rotary_factor": "rotary_percent",
    },
)
