"""Qwen's vision-language models."""

from unshard.arch import Linear, Naming, Norm, Part, Rule, Spec, Stack, StackedExperts
from unshard.arch.families.blocks import gated_mlp, plain_mlp, replicated
from unshard.arch.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from unshard.arch.families.qwen_next import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from unshard.arch.families.towers import (
    IN_MODEL,
    MROPE,
    VIT,
    kept_whole,
    language_model,
    multimodal,
    towers_at,
)

_PATCH = "hidden_size", "in_channels", "temporal_patch_size", "patch_size", "patch_size"


def merger(megatron: str, first: str, second: str) -> tuple[Rule, ...]:
    """Return the rules of the MLP that merges patches. `first` and `second` are HF's modules."""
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
    model=(replicated("patch_embed.proj.weight", *_PATCH),),
)
_QWEN2_MERGER = (
    Norm(megatron="decoder.final_layernorm", hf="merger.ln_q", bias="norm_bias"),
    *merger("projection.encoder.", "merger.mlp.0", "merger.mlp.2"),
)
_QWEN2_TOWER = _TOWER.derive(
    "qwen2_vl_vision",
    defaults={"embed_dim": 1280, "mlp_ratio": 4},
    # In this tower's config, `hidden_size` is the width of the output.
    values={"hidden_size": "embed_dim", "out_hidden_size": "vision_config.hidden_size or 3584"},
    model=_QWEN2_MERGER,
    layer=plain_mlp("mlp", "mlp.fc1", "mlp.fc2", "int(embed_dim * mlp_ratio)", bias=True),
)
QWEN2_5_TOWER = _TOWER.derive(
    "qwen2_5_vl_vision",
    defaults={"out_hidden_size": 3584, "intermediate_size": 3420},
    values={"norm_bias": False},
    model=_QWEN2_MERGER,
    layer=gated_mlp("mlp", "mlp", bias=True),
)
QWEN3_5_TOWER = _TOWER.derive(
    "qwen3_5_vision",
    defaults={
        "patch_size": 16,
        "depth": 27,
        "num_position_embeddings": 2304,
        "out_hidden_size": 3584,
    },
    model=(
        replicated("patch_embed.proj.bias", "hidden_size"),
        replicated("pos_embed.weight", "num_position_embeddings", "hidden_size"),
        Norm(megatron="merger.patch_norm", hf="merger.norm", bias=True),
        *merger("merger.", "merger.linear_fc1", "merger.linear_fc2"),
    ),
    layer=plain_mlp("mlp", "mlp.linear_fc1", "mlp.linear_fc2", "intermediate_size", bias=True),
)
_QWEN3_TOWER = QWEN3_5_TOWER.derive(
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
                *merger("", "linear_fc1", "linear_fc2"),
            ),
        ),
    ),
)


def tower(spec: Spec, hf: str) -> Part:
    """Return the part for a vision tower that is built from Megatron's layers."""
    return Part(
        name="vision tower", spec=spec, config="vision_config", megatron="vision_model", hf=hf
    )


def _qwen2(name: str, classes: str, vision: Spec) -> Spec:
    """Return a family whose tower Bridge keeps whole, and mbridge builds from Megatron's layers."""
    built = tower(vision, "visual")
    namings = (
        Naming(producers=("mbridge", "megatron-lm"), parts=(built,)),
        *towers_at(built, swift="visual.visual"),
    )
    text = language_model(QWEN2_VL_TEXT)
    return multimodal(name, classes, text, kept_whole(built, "visual"), namings=namings)


def _qwen3(name: str, classes: str, text: Spec, vision: Spec, **whole: str) -> Spec:
    """Return a family whose tower Bridge builds from Megatron's layers, and `whole` keep whole."""
    built = tower(vision, "model.visual")
    namings = towers_at(built, swift="visual.visual", **whole)
    return multimodal(name, classes, language_model(text, moved=IN_MODEL), built, namings=namings)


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
_WHOLE = {"mbridge": "vision_model", "slime": "model.visual"}

FAMILIES = (
    _qwen2("qwen2_vl", "Qwen2VL", _QWEN2_TOWER),
    _qwen2("qwen2_5_vl", "Qwen2_5_VL", QWEN2_5_TOWER),
    _qwen3("qwen3_vl", "Qwen3VL", QWEN3_VL_TEXT, _QWEN3_TOWER, slime="vision_model"),
    _qwen3("qwen3_vl_moe", "Qwen3VLMoe", _QWEN3_VL_MOE_TEXT, _QWEN3_TOWER, slime="vision_model"),
    _qwen3("qwen3_5", "Qwen3_5", QWEN3_5_TEXT, QWEN3_5_TOWER, **_WHOLE),
    _qwen3("qwen3_5_moe", "Qwen3_5Moe", QWEN3_5_MOE_TEXT, QWEN3_5_TOWER, **_WHOLE),
)
