"""How vLLM, SGLang and transformers name and join the modules of a model that they load.

These facts matter only to quantised models. A loader builds each of its own modules either plain
or quantised, and decides by looking for its own name for the module in the config's lists.
"""

import re
from typing import NamedTuple


class Fusion(NamedTuple):
    """Sibling modules that servers join into one matrix, wherever the first of them exists."""

    parts: tuple[str, ...]
    names: tuple[str, ...]
    """What servers call the joined module."""


FUSIONS = (
    Fusion(
        ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_a_proj", "g_proj"),
        ("qkv_proj", "fused_qkv_proj", "fused_qkvg_proj", "fused_qkvbfg_a_proj", "in_proj_qkvgfab"),
    ),
    Fusion(("f_b_proj", "g_b_proj"), ("fused_fg_b_proj",)),
    Fusion(("k_proj", "q_proj", "v_proj"), ("qkv_proj",)),
    Fusion(("gate_proj", "up_proj"), ("gate_up_proj",)),
    Fusion(("w3", "w1"), ("gate_up_proj", "w13")),
    Fusion(
        ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
        ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "fused_qkv_a_g_proj"),
    ),
    Fusion(("wq_a", "wkv"), ("fused_wqa_wkv", "wqkv_a")),
    Fusion(("wgate", "wkv"), ("fused_wkv_wgate", "wkv_gate")),
    Fusion(("wk", "weights_proj"), ("wk_weights_proj",)),
    Fusion(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
    Fusion(("in_proj_b", "in_proj_a"), ("in_proj_ba",)),
    Fusion(("index_q_proj", "index_k_proj"), ("index_qkv_proj",)),
    Fusion(("wq_du", "wk_dv", "wv_dv", "wr_du"), ("qkvr",)),
)
"""A module belongs to the first of these that applies to it."""

PREFIXES = "model", "language_model", "transformer"
"""The steps that loaders put before the language model's layers, whatever the files have."""

TOWER_MODULES = {"qkv": "qkv_proj", "out_proj": "proj", "o_proj": "proj"}
"""The servers' names for the attention of a vision or audio tower."""

SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
FUSE_ANY_SHARED_EXPERT = "glm4_moe", "glm4v_moe", "glm5_next"
"""The model types whose shared expert SGLang makes one more routed expert, without looking whether
the two are quantised alike. It then skips a plain shared expert's weights, with no error."""

EXPERTS_APART = "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp", "qwen4_exp_text", "qwen4_moe"
"""Of the model types that stack their experts, those whose experts transformers also loads one by
one. It cannot dequantise a stack, so it loads no quantised experts of the other types."""
APART_IF_COMPRESSED = "llama4", "llama4_text"
"""The model types whose experts transformers loads one by one only under compressed-tensors."""

STACKS = "gate_up_proj", "down_proj"
"""The stacks of experts that servers also take as `<expert>.gate_proj`, `up_proj`, `down_proj`."""

MTP_HEAD = ".shared_head.head.weight"
"""The copy of the head in a multi-token-prediction layer."""

EXPERT_DTYPE = "expert_dtype"
NEED_EXPERT_DTYPE = ("deepseek_v4",)
"""The model types whose FP8 releases say in `EXPERT_DTYPE` whether the experts have 4 or 8 bits."""

ACTIVATION_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point", "qscale_act"),
)
"""What calibration leaves beside a quantised weight, for quantising its inputs and outputs."""
