"""Shanghai AI Laboratory's InternLM and InternVL."""

from unshard.arch.families.llama import LLAMA
from unshard.arch.families.qwen import QWEN2
from unshard.arch.families.towers import IN_SWIFT, language_model, module, multimodal, towers_at

INTERNLM3 = LLAMA.derive(
    "internlm3",
    classes="InternLM3",
    defaults={"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5},
    synonyms={"attention_bias": "qkv_bias", "mlp_bias": "bias"},
    values={"o_bias": "mlp_bias"},
    from_run={"attention_bias": "add_qkv_bias"},
)

_DEPTH = "vision_config.num_hidden_layers or 24"
_TOWERS = (
    module("vision tower", "vision_tower", layer=_DEPTH),
    module("projector", "multi_modal_projector"),
)
# The repositories whose names end in `-hf`.
INTERNVL = multimodal(
    "internvl",
    "InternVL",
    language_model(QWEN2, hf="language_model", varies=True),
    *_TOWERS,
    defaults={"tie_word_embeddings": True},
    namings=towers_at(*_TOWERS, swift=IN_SWIFT),
)

_OWN_TOWERS = module("vision tower", "vision_model", layers=_DEPTH), module("projector", "mlp1")
# The other repositories, which bring their own code.
INTERNVL_CHAT = multimodal(
    "internvl_chat",
    "InternVLChat",
    language_model(QWEN2, "llm_config", hf="language_model", varies=True),
    *_OWN_TOWERS,
    class_names={"lm": "InternVLChatModel"},
    namings=towers_at(*_OWN_TOWERS, swift=IN_SWIFT),
)

FAMILIES = INTERNLM3, INTERNVL, INTERNVL_CHAT
