"""Mixtral: Mistral's attention, and experts in every layer."""

from unshard.arch.language.experts import Experts
from unshard.arch.moe import SOFTMAX_MOE, router

MIXTRAL = SOFTMAX_MOE.derive(
    "mixtral",
    classes="Mixtral",
    without=("moe_intermediate_size", "norm_topk_prob"),
    defaults={
        "num_key_value_heads": 8,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    values={"attention_bias": False, "norm_topk_prob": True, "window": "sliding_window"},
    layer=(
        router("block_sparse_moe.gate"),
        Experts(
            megatron="mlp.experts",
            hf="block_sparse_moe.experts",
            gate="w1",
            up="w3",
            down="w2",
            width="intermediate_size",
        ),
    ),
    loaded_names={"block_sparse_moe.gate.weight": "mlp.gate.weight"},
    from_run={"intermediate_size": "moe_ffn_hidden_size", "sliding_window": "window_size"},
)
