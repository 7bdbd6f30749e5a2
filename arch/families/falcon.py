"""TII's Falcon-H1: Mamba-2 and attention side by side in each layer."""

from unshard.arch import Norm
from unshard.arch.families.blocks import attention, gated_mlp, mamba, same_names
from unshard.arch.families.llama import LLAMA

_SCALED = "embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out"
_MULTIPLIERS = {
    **{f"{name}_multiplier": 1.0 for name in _SCALED},
    "mlp_multipliers": [1.0] * 2,
    "ssm_multipliers": [1.0] * 5,
}

FALCON_H1 = LLAMA.derive(
    "falcon_h1",
    classes="FalconH1",
    # Runs record no RoPE scaling, because Megatron's hybrid model has none.
    without=("rope_scaling",),
    defaults={
        "rope_scaling": None,
        **_MULTIPLIERS,
        **dict.fromkeys(("mamba_proj_bias", "projectors_bias", "mamba_rms_norm"), False),
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "mamba_d_ssm": 1024,
        "mamba_expand": 2,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    },
    values={
        "ssm_heads": "mamba_n_heads",
        "ssm_width": "mamba_d_ssm or int(mamba_expand * hidden_size)",
        "ssm_state": "mamba_n_groups * mamba_d_state",
        "ssm_kernel": "mamba_d_conv",
        "ssm_conv_bias": "mamba_conv_bias",
        "ssm_in_bias": "mamba_proj_bias",
        "ssm_out_bias": "projectors_bias",
    },
    model=(Norm(megatron="decoder.final_layernorm", hf="model.final_layernorm"),),
    renames={"decoder.final_layernorm": "decoder.final_norm", "input_layernorm": "norm"},
    layer=(
        *mamba("mamba_mixer", "mamba", norm="mamba_rms_norm"),
        *attention("self_attn"),
        Norm(megatron="pre_mlp_layernorm", hf="pre_ff_layernorm"),
        *gated_mlp("mlp", "feed_forward", bias="mlp_bias"),
    ),
    stacked=False,
    settings={
        "mamba_n_heads": "mamba_num_heads",
        "mamba_n_groups": "mamba_num_groups",
        "mamba_d_state": "mamba_state_dim",
        "mamba_rms_norm": "rmsnorm",
        **same_names(*_MULTIPLIERS),
    },
    expects={"rope_scaling": "rope_scaling"},
    from_run={
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_ssm": "mamba_num_heads * mamba_head_dim",
        "mamba_d_conv": "d_conv",
        "mamba_conv_bias": "conv_bias",
        "mamba_chunk_size": "chunk_size",
        "mamba_norm_before_gate": "norm_before_gate",
    },
)

FAMILIES = (FALCON_H1,)
