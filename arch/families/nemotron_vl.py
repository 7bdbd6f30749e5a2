"""NVIDIA's multimodal models: Nemotron-H with a RADIO vision tower, and perhaps an audio tower."""

from typing import Any

from unshard.arch import Naming, Part, Rule, Spec
from unshard.arch.families.blocks import linear, plain_mlp, replicated
from unshard.arch.families.nemotron import NEMOTRON_H
from unshard.arch.families.towers import VIT, language_model

_H, _PATCHES = "hidden_size", "patch_generator"
_PIXELS = "3 * patch_size ** 2"
_CONSTANTS = "input_conditioner", "summary_idxs", "layer_scale"
"""Tensors of the tower that a repository may hold, and that Megatron's RADIO does not have."""
# The repositories call the language model's config `llm_config`, and transformers `text_config`.
_TEXT = language_model(NEMOTRON_H, "llm_config.text_config", hf="language_model")

# The published configs name this tower and give none of its sizes, so the defaults are ViT-H's.
_RADIO = VIT.derive(
    "radio",
    without=("num_hidden_layers", "num_attention_heads"),
    defaults={
        **dict.fromkeys(("num_cls_tokens", "num_registers", "max_img_size")),
        **dict.fromkeys(("separate_video_embedder", "video_patch_dim"), False),
        "hidden_size": 1280,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "mlp_ratio": 4,
        "patch_size": 16,
        "video_temporal_patch_size": 2,
        "usual_tokens": 10,
    },
    values={
        "tokens": "num_cls_tokens + num_registers if num_cls_tokens else usual_tokens",
        "positions": "((max_img_size or 2048) // patch_size) ** 2",
        "embeds_video": "separate_video_embedder or video_patch_dim",
    },
    model=(
        replicated("class_token", "tokens", _H, hf=f"{_PATCHES}.cls_token.token"),
        replicated("position_embeddings", "1", "positions", _H, hf=f"{_PATCHES}.pos_embed"),
        linear("embedder", f"{_PATCHES}.embedder", _H, _PIXELS, "column"),
        linear(
            "video_embedder",
            f"{_PATCHES}.video_embedder",
            *(_H, f"video_temporal_patch_size * {_PIXELS}", "column", "embeds_video"),
        ),
    ),
    layer=plain_mlp("mlp", "mlp.fc1", "mlp.fc2", "int(hidden_size * mlp_ratio)", bias=True),
)


def _projector(
    megatron: str, hf: tuple[str, str, str], inputs: str, width: str, when: str
) -> tuple[Rule, ...]:
    """Return the rules of a projector. `hf` names its norm and its two matrices."""
    first, second = (f"{megatron}.encoder.linear_fc{number}" for number in (1, 2))
    return (
        replicated(f"{first}.layer_norm_weight", inputs, hf=f"{hf[0]}.weight", when=when),
        linear(first, hf[1], width, inputs, "column", when),
        linear(second, hf[2], "(llm_config or text_config).hidden_size", width, "row", when),
    )


_PROJECTORS = (
    *_projector(
        "vision_projection",
        ("mlp1.0", "mlp1.1", "mlp1.3"),
        "(vit_hidden_size or vision_hidden_size) * int(1 / downsample_ratio) ** 2",
        "projector_hidden_size",
        "True",
    ),
    *_projector(
        "sound_projection",
        ("sound_projection.norm", "sound_projection.linear1", "sound_projection.linear2"),
        "sound.hidden_size",
        "sound.projection_hidden_size",
        "sound",
    ),
)


def _towers(radio: Spec, prefix: str = "") -> tuple[Part, ...]:
    return (
        Part(
            name="vision tower",
            spec=radio,
            config="vision_config",
            megatron=f"{prefix}vision_model",
            hf="vision_model.radio_model.model",
        ),
        Part(
            name="audio tower",
            megatron=f"{prefix}sound_model.encoder",
            hf="sound_encoder.encoder",
            when="sound",
        ),
    )


def _family(
    name: str, hf_class: str, radio: Spec = _RADIO, projector: int = 20480, **changes: Any
) -> Spec:
    """Return one of the families, which differ mainly in the name of their class."""
    in_llava = Naming(
        producers=("bridge-0.6",),
        parts=_towers(radio, "llava_model."),
        renames={
            module: f"llava_model.{module}"
            for module in ("language_model", "vision_projection", "sound_projection")
        },
    )
    fields = {
        "text": Part.model_validate(dict(_TEXT) | {"moved": {"mtp.": "mtp."}}),
        "model_type": hf_class,
        "model": _PROJECTORS,
        "namings": (in_llava,),
        **changes,
    }
    return Spec(
        name=name,
        classes=hf_class,
        class_names={"lm": hf_class},
        derivable=False,
        defaults={
            **dict.fromkeys(("llm_config", "text_config", "sound_config", "audio_config")),
            "vit_hidden_size": None,
            "vision_hidden_size": 1280,
            "downsample_ratio": 0.5,
            "projector_hidden_size": projector,
        },
        values={"sound": "sound_config or audio_config"},
        parts=_towers(radio),
        hf_only=tuple(f"vision_model.*{name}*" for name in _CONSTANTS),
        unsaved=("sound_encoder.encoder.feature_extractor.*",),
        producers=("bridge",),
        **fields,
    )


# Nemotron Nano 2 VL has 16 class tokens. Early Omni models, which have experts, bear its name too.
_VL_RADIO = _RADIO.derive(
    "radio",
    values={
        "blocks": "llm_config.hybrid_override_pattern or llm_config.layers_block_type",
        "usual_tokens": "10 if 'E' in blocks or 'moe' in blocks else 16",
    },
)
NEMOTRON_VL = _family("nemotron_vl", "NemotronH_Nano_VL_V2", _VL_RADIO)
NEMOTRON_OMNI = _family("nemotron_omni", "NemotronH_Nano_Omni_Reasoning_V3")
NEMOTRON_SUPER_OMNI = _family("nemotron_super_omni", "NemotronH_Super_Omni_Reasoning_V3")

# Nemotron 3.5 Super VL has its MTP layer inside the language model, and with it a last tower norm.
NEMOTRON_H_OMNI = _family(
    "nemotron_h_omni",
    "NemotronH_Omni_Reasoning_V3",
    _RADIO.derive("radio", values={"embeds_video": "video_temporal_patch_size"}),
    projector=4096,
    model_type="nemotron_h_omni",
    text=_TEXT,
    model=(
        *_PROJECTORS,
        *(
            replicated(
                f"vision_model.decoder.final_layernorm.{name}",
                "vision_config.hidden_size or 1280",
                hf=f"vision_projector.vision_final_layernorm.{name}",
                when="(llm_config or text_config).num_nextn_predict_layers",
            )
            for name in ("weight", "bias")
        ),
    ),
    namings=(),
)

FAMILIES = NEMOTRON_VL, NEMOTRON_OMNI, NEMOTRON_SUPER_OMNI, NEMOTRON_H_OMNI
