"""Microsoft's Phi-3 and Phi-4: Mistral, with its projections joined."""

from unshard.arch import FusedQKV
from unshard.arch.families.blocks import JOINED_GATE_UP
from unshard.arch.families.mistral import MISTRAL

_QKV = "self_attn.qkv_proj"

PHI3 = MISTRAL.derive(
    "phi3",
    classes="Phi3",
    defaults={
        "num_key_value_heads": None,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    },
    values={"rotary_share": "partial_rotary_factor"},
    layer=(FusedQKV(megatron="self_attention.linear_qkv", q=_QKV, k=_QKV, v=_QKV), JOINED_GATE_UP),
    # The HF class defaults to padding token 32000, which may lie beyond the vocabulary.
    from_run={"partial_rotary_factor": "rotary_percent", "pad_token_id": "None"},
)

FAMILIES = (PHI3,)
