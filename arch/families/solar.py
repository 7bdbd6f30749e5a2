"""Upstage's Solar Open: Llama's attention, and DeepSeek-V3's experts in every layer."""

from unshard.arch.families.moe import SIGMOID_MOE

SOLAR_OPEN = SIGMOID_MOE.derive(
    "solar_open",
    classes="SolarOpen",
    without=("first_k_dense_replace", "intermediate_size"),
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    values={"dense": False, "o_bias": False},
    from_run={"attention_bias": "add_qkv_bias"},
)

FAMILIES = (SOLAR_OPEN,)
