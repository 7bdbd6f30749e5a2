"""Meta's Muse Glimmer: Gemma 2's norms, and attention with a gate of its own."""

from unshard.arch import Linear, Norm
from unshard.arch.families.blocks import FULL_LAYERS, layer_is, replicated
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    language_model,
    module,
    multimodal,
    placed,
)

_TEXT = LLAMA.derive(
    "muse_glimmer_text",
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "layer_types": None,
    },
    values={
        "window": "sliding_window",
        "sliding": layer_is("sliding_attention", "(num_hidden_layers - 1 - layer) % 4"),
    },
    zero_centered=True,
    without=("decoder.final_layernorm",),
    # The last norm is a plain scale on both sides, though the run is zero-centred.
    model=(replicated("decoder.final_layernorm.weight", "hidden_size", hf="model.norm.weight"),),
    layer=(
        Linear(
            megatron="self_attention.gate_proj",
            hf="self_attn.gate_proj",
            shape=("num_attention_heads * head_dim", "hidden_size"),
            cut="column",
        ),
        Norm(megatron="post_attention_layernorm", hf="post_attention_layernorm"),
        Norm(megatron="pre_mlp_layernorm", hf="pre_feedforward_layernorm"),
        Norm(megatron="post_feedforward_layernorm", hf="post_feedforward_layernorm"),
    ),
    expects={"full_attention_layers": FULL_LAYERS},
)
_TOWERS = (
    module("vision tower", "model.vision_tower"),
    module("adapter", "model.vision_adapter"),
    module("projector", "model.vision_projection"),
)

MUSE_GLIMMER = multimodal(
    "muse_glimmer",
    "MuseGlimmer",
    language_model(_TEXT, moved=IN_MODEL),
    *placed(_TOWERS, IN_SWIFT),
    producers=("swift",),
)

FAMILIES = (MUSE_GLIMMER,)
