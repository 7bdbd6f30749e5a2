"""Phi-3 and Phi-4: Mistral, with Q/K/V in one HF matrix and gate/up in another."""

from unshard.arch import FusedQKV, GateUp, Spec
from unshard.registry import get_spec, hookimpl

QKV, GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"

PHI3 = get_spec("mistral").derive(
    "phi3",
    classes="Phi3",
    defaults={
        "num_key_value_heads": None,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    },
    values={"rotary_share": "partial_rotary_factor"},
    layer=(
        FusedQKV(megatron="self_attention.linear_qkv", q=QKV, k=QKV, v=QKV),
        GateUp(megatron="mlp.linear_fc1", gate=GATE_UP, up=GATE_UP),
    ),
    from_run={"partial_rotary_factor": "rotary_percent", "pad_token_id": "None"},
)


@hookimpl
def unshard_architectures() -> list[Spec]:
    return [PHI3]
