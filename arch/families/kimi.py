"""Moonshot's Kimi, whose language model is DeepSeek-V3's."""

from unshard.arch import Part, Spec
from unshard.arch.families.deepseek import DEEPSEEK_V3
from unshard.arch.families.towers import IN_SWIFT, language_model, module, multimodal, towers_at

KIMI_K2 = DEEPSEEK_V3.derive("kimi_k2")


def _with_vision(name: str, classes: str, projector: Part) -> Spec:
    depth = "vision_config.vt_num_hidden_layers or vision_config.num_hidden_layers or 27"
    towers = module("vision tower", "vision_tower", blocks=depth), projector
    text = language_model(DEEPSEEK_V3, hf="language_model")
    return multimodal(name, classes, text, *towers, namings=towers_at(*towers, swift=IN_SWIFT))


KIMI_VL = _with_vision("kimi_vl", "KimiVL", module("projector", "multi_modal_projector"))
KIMI_K25 = _with_vision("kimi_k25", "KimiK25", module("projector", "mm_projector"))

FAMILIES = KIMI_K2, KIMI_VL, KIMI_K25
