"""Qwen's audio models. Trainers hold only an Omni model's thinker, not the parts that speak."""

from unshard.arch import Naming, Spec
from unshard.arch.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from unshard.arch.families.towers import (
    IN_SWIFT,
    MROPE,
    kept_whole,
    language_model,
    module,
    multimodal,
    placed,
)

QWEN2_AUDIO = multimodal(
    "qwen2_audio",
    "Qwen2Audio",
    # Published configs leave out every field that has its default value.
    language_model(
        QWEN2.derive(
            "qwen2_audio_text",
            defaults={"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32},
        ),
        hf="language_model",
    ),
    module("audio tower", "audio_tower", layers="audio_config.encoder_layers or 32"),
    module("projector", "multi_modal_projector"),
)


def _omni(name: str, classes: str, text: Spec, depth: int, voice: str) -> Spec:
    """Return an Omni family. `depth` is its vision tower's default, and `voice` its vocoder."""
    sees = module(
        "vision tower", "thinker.visual", blocks=f"thinker_config.vision_config.depth or {depth}"
    )
    hears = module(
        "audio tower",
        "thinker.audio_tower",
        layers="thinker_config.audio_config.encoder_layers or 32",
    )
    return multimodal(
        name,
        classes,
        language_model(text, "thinker_config.text_config", hf="thinker"),
        kept_whole(sees, "thinker.visual"),
        kept_whole(hears, "thinker.audio_model"),
        renames={"language_model": "thinker.language_model"},
        namings=(
            Naming(
                producers=("swift",),
                without=("language_model",),
                parts=placed((sees, hears), IN_SWIFT),
            ),
        ),
        defaults={"enable_audio_output": True, "tie_word_embeddings": False},
        hf_only=("talker.*", f"{voice}.*"),
        hf_only_switch="enable_audio_output",
    )


_QWEN2_5_TEXT = QWEN2.derive(
    "qwen2_5_omni_text", defaults={"num_key_value_heads": 4, "rope_theta": 1e6}, expects=MROPE
)
_QWEN3_TEXT = QWEN3_MOE.derive(
    "qwen3_omni_moe_text", defaults={"norm_topk_prob": True, "rope_theta": 1e6}, expects=MROPE
)

# Qwen's own repositories have a thinker, and those converted for transformers do not.
_ASR_TOWER = module(
    "audio tower",
    "thinker.audio_tower",
    "thinker_config",
    layers="thinker_config.audio_config.encoder_layers or 24",
)
QWEN3_ASR = multimodal(
    "qwen3_asr",
    "Qwen3ASR",
    language_model(
        QWEN3.derive("qwen3_asr_text", defaults={"rope_theta": 1e6}, expects=MROPE),
        "thinker_config.text_config",
        moved={
            "model.": "{'thinker.model' if thinker_config else 'model.language_model'}.",
            "lm_head.": "{'thinker.lm_head' if thinker_config else 'lm_head'}.",
        },
    ),
    kept_whole(_ASR_TOWER, "thinker.audio_model"),
    module("converted audio tower", "model.audio_tower", "not thinker_config"),
    module("projector", "model.multi_modal_projector", "not thinker_config"),
    renames={"language_model": "thinker.language_model"},
    defaults={"thinker_config": None},
    producers=("bridge",),
    namings=(
        Naming(
            producers=("swift",), without=("language_model",), parts=placed((_ASR_TOWER,), IN_SWIFT)
        ),
    ),
)

FAMILIES = (
    QWEN2_AUDIO,
    QWEN3_ASR,
    _omni("qwen2_5_omni", "Qwen2_5Omni", _QWEN2_5_TEXT, depth=32, voice="token2wav"),
    _omni("qwen3_omni_moe", "Qwen3OmniMoe", _QWEN3_TEXT, depth=27, voice="code2wav"),
)
