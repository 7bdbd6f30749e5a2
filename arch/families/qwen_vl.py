"""Qwen's vision-language models."""

from typing import Any

from unshard.arch import Direct, GateUp, Linear, Naming, Norm, Part, Rule, Stack, StackedExperts
from unshard.arch.families.blocks import plain_mlp
from unshard.arch.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from unshard.arch.families.qwen_next import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from unshard.arch.families.towers import IN_MODEL, MROPE, VIT, kept_whole, multimodal, towers_at

_PATCH = "hidden_size", "in_channels", "temporal_patch_size", "patch_size", "patch_size"


def _whole(name: str, *shape: str) -> Rule:
    return Direct(megatron=name, hf=name, shape=shape, cut="replicated")


def _merger(megatron: str, first: str, second: str) -> tuple[Rule, ...]:
    return (
        Linear(megatron=f"{megatron}linear_fc1", hf=first, shape=("merged", "merged"), bias=True),
        Linear(
            megatron=f"{megatron}linear_fc2",
            hf=second,
            shape=("out_hidden_size", "merged"),
            bias=True,
        ),
    )


_TOWER = VIT.derive(
    "qwen_vit",
    defaults={
        "in_channels": 3,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_heads": 16,
        "depth": 32,
    },
    values={"merged": "hidden_size * spatial_merge_size ** 2"},
    model=(_whole("patch_embed.proj.weight", *_PATCH),),
)
_QWEN2_TOWER = _TOWER.derive(
    "qwen2_vl_vision",
    defaults={"embed_dim": 1280, "mlp_ratio": 4},
    # Its `hidden_size` is that of the language model.
    values={"hidden_size": "embed_dim", "out_hidden_size": "text_width"},
    synonyms={"text_width": "hidden_size"},
    model=(
        Norm(megatron="decoder.final_layernorm", hf="merger.ln_q", bias="norm_bias"),
        *_merger("projection.encoder.", "merger.mlp.0", "merger.mlp.2"),
    ),
    layer=plain_mlp("mlp", "mlp.fc1", "mlp.fc2", "int(embed_dim * mlp_ratio)", bias=True),
)
QWEN2_5_TOWER = _TOWER.derive(
    "qwen2_5_vl_vision",
    defaults={"out_hidden_size": 3584, "intermediate_size": 3420},
    values={"norm_bias": False},
    model=_QWEN2_TOWER.model,
    layer=(
        GateUp(megatron="mlp.linear_fc1", gate="mlp.gate_proj", up="mlp.up_proj", bias=True),
        Linear(
            megatron="mlp.linear_fc2",
            hf="mlp.down_proj",
            shape=("hidden_size", "intermediate_size"),
            bias=True,
        ),
    ),
)
_QWEN3_5_TOWER = _TOWER.derive(
    "qwen3_5_vision",
    defaults={
        "patch_size": 16,
        "depth": 27,
        "num_position_embeddings": 2304,
        "out_hidden_size": 3584,
    },
    model=(
        _whole("patch_embed.proj.bias", "hidden_size"),
        _whole("pos_embed.weight", "num_position_embeddings", "hidden_size"),
        Norm(megatron="merger.patch_norm", hf="merger.norm", bias=True),
        *_merger("merger.", "merger.linear_fc1", "merger.linear_fc2"),
    ),
    layer=plain_mlp("mlp", "mlp.linear_fc1", "mlp.linear_fc2", "intermediate_size", bias=True),
)
_QWEN3_TOWER = _QWEN3_5_TOWER.derive(
    "qwen3_vl_vision",
    defaults={"deepstack_visual_indexes": [8, 16, 24]},
    model=(
        Stack(
            megatron="decoder.deepstack_merger_list",
            hf="deepstack_merger_list",
            count="len(deepstack_visual_indexes)",
            when="deepstack_visual_indexes",
            rules=(
                Norm(megatron="patch_norm", hf="norm", width="merged", bias=True),
                *_merger("", "linear_fc1", "linear_fc2"),
            ),
        ),
    ),
)


def _tower(spec: Any, hf: str) -> Part:
    return Part(
        name="vision tower", spec=spec, config="vision_config", megatron="vision_model", hf=hf
    )


def _qwen2(spec: Any) -> dict[str, Any]:
    tower = _tower(spec, "visual")
    built = Naming(producers=("mbridge", "megatron-lm"), parts=(tower,))
    return {
        "parts": (kept_whole(tower, "visual"),),
        "namings": (built, *towers_at(tower, swift="visual.visual")),
    }


def _qwen3(spec: Any, **places: str) -> dict[str, Any]:
    tower = _tower(spec, "model.visual")
    return {
        "moved": IN_MODEL,
        "parts": (tower,),
        "namings": towers_at(tower, swift="visual.visual", **places),
    }


QWEN2_VL_TEXT = QWEN2.derive(
    "qwen2_vl_text",
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    },
    expects=MROPE,
)
QWEN3_VL_TEXT = QWEN3.derive("qwen3_vl_text", defaults={"rope_theta": 5e5}, expects=MROPE)
_STACK = "mlp.experts.gate_up_proj"
_QWEN3_VL_MOE_TEXT = QWEN3_MOE.derive(
    "qwen3_vl_moe_text",
    defaults={
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "rope_theta": 5e5,
    },
    values={"norm_topk_prob": True},
    layer=(
        StackedExperts(
            megatron="mlp.experts",
            gate=_STACK,
            up=_STACK,
            down="mlp.experts.down_proj",
            width="moe_intermediate_size",
            transposed=True,
            when="not dense",
        ),
    ),
    expects=MROPE,
    needs={
        "hidden_size not in [moe_intermediate_size, 2 * moe_intermediate_size]": (
            "transformers tells the Hub's transposed experts from its own only by their shape"
        )
    },
)
_QWEN3_5 = _qwen3(_QWEN3_5_TOWER, mbridge="vision_model", slime="model.visual")

FAMILIES = (
    multimodal("qwen2_vl", "Qwen2VL", QWEN2_VL_TEXT, **_qwen2(_QWEN2_TOWER)),
    multimodal("qwen2_5_vl", "Qwen2_5_VL", QWEN2_VL_TEXT, **_qwen2(QWEN2_5_TOWER)),
    multimodal("qwen3_vl", "Qwen3VL", QWEN3_VL_TEXT, **_qwen3(_QWEN3_TOWER, slime="vision_model")),
    multimodal(
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        _QWEN3_VL_MOE_TEXT,
        **_qwen3(_QWEN3_TOWER, slime="vision_model"),
    ),
    multimodal("qwen3_5", "Qwen3_5", QWEN3_5_TEXT, **_QWEN3_5),
    multimodal("qwen3_5_moe", "Qwen3_5Moe", QWEN3_5_MOE_TEXT, **_QWEN3_5),
)
