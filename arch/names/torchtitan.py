"""torchtitan's names, from release 0.2 to 0.4.

The names are alike in all of its models, but the order of the rows is not. Each list first splits
the tensors that 0.4 fuses, so that the rest of the list serves every release.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from unshard.arch.names.rewrites import Rewrite
from unshard.arch.names.trainer_names import TrainerNames

LORA = re.compile(r"\.lora_[ab]\.weight$")


def _renames(names: Mapping[str, str]) -> list[Rewrite]:
    """Return rewrites that each replace whole steps of a name."""
    return [Rewrite(rf"(?<![^.]){re.escape(old)}(?![^.])", [new]) for old, new in names.items()]


def _joined(parts: Sequence[str], name: str, axis: int, *then: Sequence[Any]) -> list[Rewrite]:
    """Return rewrites that join the tensors of these patterns, in this order, along an axis."""
    return [
        Rewrite(part, [name], [["join", axis, index, len(parts)], *then])
        for index, part in enumerate(parts)
    ]


def _language_model(prefix: str = "model.", head: str = "lm_head.") -> list[Rewrite]:
    """Return the renames that all language models share."""
    return [
        Rewrite(r"^(layers|norm)\.", [f"{prefix}\\1."]),
        Rewrite(r"^tok_embeddings\.", [f"{prefix}embed_tokens."]),
        Rewrite(r"^(?:output|lm_head)\.", [head]),
        Rewrite(r"attention\.w([qkvo])\.", ["self_attn.\\1_proj."]),
        *_renames({"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
        *_renames({"attention": "self_attn", "router.gate": "gate", "feed_forward": "mlp"}),
        *_renames({"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}),
    ]


def _each_expert(
    module: str = "mlp", names: Sequence[str] = ("gate_proj", "down_proj", "up_proj")
) -> list[Rewrite]:
    """Return rewrites that give each routed expert its own three matrices."""
    return [
        Rewrite(rf"\w+\.experts\.w{n}_E$", [f"{module}.experts.*.{name}.weight"], [["unstack"]])
        for n, name in enumerate(names, 1)
    ]


_QUERIES_IN_GROUP = "num_attention_heads // num_key_value_heads"
_UNFUSED = [
    # Each KV group has its queries, its key and its value: [q0 q1 k0 v0 | q2 q3 k1 v1].
    Rewrite(
        r"qkv_linear\.wqkv\.",
        ["wq.", "wk.", "wv."],
        [["ungroup", "num_key_value_heads", _QUERIES_IN_GROUP, 1, 1]],
    ),
    Rewrite(r"(?:qkv_linear|inner_attention|inner_experts)\.", [""]),
    *_renames({"moe": "feed_forward", "routed_experts": "experts"}),
    # Routed experts become `w1_E`, `w2_E` and `w3_E`, stacked on their first axis.
    Rewrite(r"experts\.(w[123])(?:_E[FD]{2})?$", ["experts.\\1_E"]),
    Rewrite(r"\.experts\.w2\.weight$", [".experts.w2_E"]),
    Rewrite(r"\.experts\.w13\.weight$", [".experts.w1_E", ".experts.w3_E"], [["unbind", 1]]),
    Rewrite(r"\.experts\.w13\.bias$", [".experts.b1_E", ".experts.b3_E"], [["unbind", 1]]),
    Rewrite(r"\.w13\.", [".w1.", ".w3."], [["unbind", 0]]),
]
_ROUTING_BIAS = r"(?:moe|feed_forward)\.expert_bias(?:_E)?$"
_NO_ROUTING_BIAS = Rewrite(_ROUTING_BIAS, [])
_GATE_AND_UP = r"\.w1_E$", r"\.w3_E$"

# Llama's queries and keys have each rotary pair on adjacent rows. Qwen's are as HF has them.
_LLAMA = [*_UNFUSED, Rewrite(r"(\.w[qk]\.weight)$", ["\\1"], [["rotary"]]), *_language_model()]
_QWEN3 = [_NO_ROUTING_BIAS, *_UNFUSED, *_language_model(), *_each_expert()]
_GPT_OSS = [
    _NO_ROUTING_BIAS,
    *_UNFUSED,
    *_renames({"router.gate": "router", "experts.w2.bias": "experts.down_proj_bias"}),
    # HF alternates gate and up, and has the input axis before the output axis.
    *_joined(_GATE_AND_UP, ".gate_up_proj", 1, ["pair", 1], ["swap", 1, 2]),
    *_joined((r"\.b1_E$", r"\.b3_E$"), ".gate_up_proj_bias", 1, ["pair", 1]),
    Rewrite(r"\.w2_E$", [".down_proj"], [["swap", 1, 2]]),
    *_language_model(),
]

_LATENT_ATTENTION = _renames(
    {
        "wq_a": "q_a_proj",
        "wq_b": "q_b_proj",
        "q_norm": "q_a_layernorm",
        "wkv_a": "kv_a_proj_with_mqa",
        "wkv_b": "kv_b_proj",
        "kv_norm": "kv_a_layernorm",
    }
)


def _deepseek(outer: str = "") -> list[Rewrite]:
    return [
        *_UNFUSED,
        Rewrite(_ROUTING_BIAS, ["mlp.gate.e_score_correction_bias"]),
        Rewrite(r"^mtp_layers\.(\d+)\.", ["layers.{num_hidden_layers + \\1}."]),
        *_renames({"mtp_norm": "shared_head.norm"}),
        *_LATENT_ATTENTION,
        *_language_model(f"{outer}model.", f"{outer}lm_head."),
        *_each_expert(),
    ]


def _patches(name: str, *sizes: str) -> Rewrite:
    """Return the rewrite that turns the linear layer over flattened patches into a convolution."""
    steps = [["unflatten", *(f"vision_config.{size}" for size in sizes)]]
    return Rewrite(r"^vision_encoder\.patch_embed\.weight$", [name], steps)


_VISION_QKV = r"\.attn\.wq\.", r"\.attn\.wk\.", r"\.attn\.wv\."
_QWEN35_TOWER = [
    _patches("model.visual.patch_embed.proj.weight", "temporal_patch_size", *["patch_size"] * 2),
    *_joined(_VISION_QKV, ".attn.qkv.", 0),
    *_renames({"patch_embed.bias": "patch_embed.proj.bias", "pos_embed": "pos_embed.weight"}),
    *_renames({"vision_encoder.layers": "model.visual.blocks", "vision_encoder": "model.visual"}),
]


def _qwen35(prefix: str) -> list[Rewrite]:
    return [
        _NO_ROUTING_BIAS,
        *_UNFUSED,
        *_joined([rf"\.in_proj_{part}\." for part in "qkv"], ".in_proj_qkv.", 0),
        *_joined([rf"\.conv_{part}\." for part in "qkv"], ".conv1d.", 0),
        Rewrite(r"\.attention\.(A_log|dt_bias|in_proj|conv1d|norm|out_proj)", [".linear_attn.\\1"]),
        *_joined(_GATE_AND_UP, ".gate_up_proj", 1),
        *_renames({"w2_E": "down_proj", "shared_experts.gate": "shared_expert_gate"}),
        *_renames({"shared_experts": "shared_expert"}),
        *_language_model(prefix),
    ]


def _moon_vit(projector: str) -> list[Rewrite]:
    """Return the rewrites of Kimi's vision tower."""
    return [
        _patches("vision_tower.patch_embed.proj.weight", "patch_size", "patch_size"),
        *_joined(_VISION_QKV, ".wqkv.", 0),
        *_renames({"norm1": "norm0", "norm2": "norm1", "attn.proj": "wo"}),
        *_renames({"linear_fc1": "fc0", "linear_fc2": "fc1"}),
        *_renames(
            {
                "vision_encoder.patch_embed.bias": "vision_tower.patch_embed.proj.bias",
                "vision_encoder.pos_embed": "vision_tower.patch_embed.pos_emb.weight",
                "vision_encoder.layers": "vision_tower.encoder.blocks",
                "vision_encoder.final_norm": "vision_tower.encoder.final_layernorm",
                "vision_encoder.projector": projector,
            }
        ),
    ]


_KIMI_TOWER = [*_moon_vit("mm_projector"), *_renames({"linear_1": "proj.0", "linear_2": "proj.2"})]
_KIMI_K3 = [
    *_KIMI_TOWER,
    *_UNFUSED,
    Rewrite(_ROUTING_BIAS, ["block_sparse_moe.gate.e_score_correction_bias"]),
    Rewrite(r"feed_forward\.(router|routed_|shared_experts)", ["block_sparse_moe.\\1"]),
    Rewrite(r"\.routed_(down|up)\.", [".routed_expert_\\1_proj."]),
    Rewrite(r"\.([qkv])_conv\.", [".\\1_conv1d."]),
    Rewrite(r"\.forget_([ab])\.", [".f_\\1_proj."]),
    Rewrite(r"\.attention\.(?:output_)?gate\.", [".attention.g_proj."]),
    Rewrite(r"\.output_(norm|proj)\.", [".o_\\1."]),
    Rewrite(r"\.dt_bias$", [".dt_bias"], [["flatten"]]),
    Rewrite(r"\.A_log$", [".A_log"], [["pad", "linear_attn_config.head_dim"]]),
    *_renames({"routed_norm": "routed_expert_norm", "beta": "b_proj"}),
    Rewrite(r"\.attention_res_", [".self_attention_res_"]),
    Rewrite(r"\.ffn_res_", [".mlp_res_"]),
    Rewrite(r"^output_res_", ["language_model.model.output_attn_res_"]),
    # The first block has no earlier blocks to weigh. The Hub's model has unused tensors for that.
    *(
        Rewrite(
            rf"^layers\.0\.mlp_res_{part}\.",
            [f"layers.0.{module}_res_{part}." for module in ("mlp", "self_attention")],
            [["beside", value]],
        )
        for part, value in (("norm", 1), ("proj", 0))
    ),
    *_LATENT_ATTENTION,
    *_language_model("language_model.model.", "language_model.lm_head."),
    *_each_expert("block_sparse_moe", ("w1", "w2", "w3")),
]

TORCHTITAN = TrainerNames(
    trainer="torchtitan",
    marker=r"tok_embeddings\.weight|layers\.\d+\.attention_norm\.weight",
    classes={
        "LlamaForCausalLM": _LLAMA,
        "Qwen3ForCausalLM": _QWEN3,
        "Qwen3MoeForCausalLM": _QWEN3,
        "DeepseekV3ForCausalLM": _deepseek(),
        "GptOssForCausalLM": _GPT_OSS,
        "Qwen3_5ForCausalLM": _qwen35("model."),
        "Qwen3_5MoeForCausalLM": _qwen35("model."),
        "Qwen3_5ForConditionalGeneration": _QWEN35_TOWER + _qwen35("model.language_model."),
        "Qwen3_5MoeForConditionalGeneration": _QWEN35_TOWER + _qwen35("model.language_model."),
        "KimiVLForConditionalGeneration": [
            *_moon_vit("multi_modal_projector"),
            *_deepseek("language_model."),
        ],
        "KimiK25ForConditionalGeneration": _KIMI_TOWER + _deepseek("language_model."),
        "KimiK3ForConditionalGeneration": _KIMI_K3,
    },
    config={"rope_interleave": True},
    way_out="export the model with torchtitan's own convert_to_hf",
)
