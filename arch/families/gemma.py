"""Google's Gemma 1 to 3."""

from unshard.arch import Direct, Linear, Naming, Norm, Part
from unshard.arch.families.blocks import (
    FULL_LAYERS,
    attention,
    layer_is,
    norms_after,
    norms_after_as,
    plain_mlp,
    replicated,
    same_names,
)
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.towers import VIT, kept_whole, language_model, multimodal

GEMMA = LLAMA.derive(
    "gemma",
    classes="Gemma",
    # The first published configs say `gelu`, but the model uses the tanh form.
    without=("hidden_act", "mlp_bias"),
    defaults={
        "num_key_value_heads": 16,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
    values={"mlp_bias": False},
    zero_centered=True,
    expects={"activation": "'gelu_pytorch_tanh'"},
    from_run={"hidden_act": "'gelu_pytorch_tanh' if activation == 'fast_gelu' else activation"},
)

_SCALES = same_names("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
_AFTER = "post_attention_layernorm", "post_feedforward_layernorm"

GEMMA2 = GEMMA.derive(
    "gemma2",
    classes="Gemma2",
    without=("hidden_act",),
    defaults={
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    values={"window": "sliding_window", "sliding": layer_is("sliding_attention", "layer % 2 == 0")},
    layer=(
        Norm(megatron="pre_mlp_layernorm", hf="pre_feedforward_layernorm"),
        *norms_after(*_AFTER),
    ),
    namings=(Naming(producers=("mbridge",), renames=norms_after_as(*_AFTER)),),
    expects={
        "softmax_scale": "query_pre_attn_scalar ** -0.5",
        # Megatron-Bridge chooses the sliding layers in code, so its runs record no list.
        "full_attention_layers": f"run and {FULL_LAYERS}",
        **_SCALES,
    },
    from_run={"sliding_window": "window_size", **_SCALES},
)

_BASES = "[rope_local_base_freq, rope_theta]"
_LINEAR = "{'rope_type': 'linear', 'factor': rope_scaling_factor}"
_LOCAL, _GLOBAL = "interleaved_attn_pattern[0]", "interleaved_attn_pattern[1]"
_TYPE = f"'sliding_attention' if layer % ({_LOCAL} + {_GLOBAL}) < {_LOCAL} else 'full_attention'"

GEMMA3_TEXT = GEMMA2.derive(
    "gemma3_text",
    classes="Gemma3Text",
    class_names={"lm": "Gemma3ForCausalLM"},
    without=("rope_theta", "rope_scaling", "attn_logit_softcapping", "final_logit_softcapping"),
    defaults={
        # Published configs leave out every field that has its default value.
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": None,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    },
    values={
        "qk_norm": True,
        "sliding": layer_is("sliding_attention", "(layer + 1) % sliding_window_pattern"),
    },
    expects={
        "rotary_base": f"run if run in {_BASES} else {_BASES}",
        "rope_scaling_factor": "rope_scaling.factor or 1",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    from_run={
        "query_pre_attn_scalar": "int(softmax_scale ** -2 + 0.5)",
        "rope_local_base_freq": "rotary_base[0]",
        "rope_theta": "rotary_base[1]",
        "rope_scaling": f"{_LINEAR} if rope_scaling_factor != 1 else None",
        "layer_types": f"[{_TYPE} for layer in range(num_layers)]",
    },
)

_PATCH = "hidden_size", "num_channels", "patch_size", "patch_size"
_PLACES = "(image_size // patch_size) ** 2", "hidden_size"
_SIGLIP = VIT.derive(
    "siglip_vision_model",
    without=("num_hidden_layers", "num_attention_heads"),
    defaults={
        "num_channels": 3,
        "image_size": 224,
        "patch_size": 16,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    },
    model=(
        replicated("conv1.weight", *_PATCH, hf="embeddings.patch_embedding.weight"),
        replicated("conv1.bias", "hidden_size", hf="embeddings.patch_embedding.bias"),
        replicated(
            "position_embeddings.weight", *_PLACES, hf="embeddings.position_embedding.weight"
        ),
        Norm(megatron="ln_post", hf="post_layernorm", bias=True),
    ),
    layer_prefix="encoder.layers",
    layer=(
        Norm(megatron="input_layernorm", hf="layer_norm1", bias=True),
        attention("self_attn", bias=True)[0],
        Linear(
            megatron="self_attention.linear_proj",
            hf="self_attn.out_proj",
            shape=("hidden_size", "hidden_size"),
            bias=True,
        ),
        Norm(megatron="pre_mlp_layernorm", hf="layer_norm2", bias=True),
        *plain_mlp("mlp", "mlp.fc1", "mlp.fc2", "intermediate_size", bias=True),
    ),
)
_TOWER = Part(
    name="vision tower",
    spec=_SIGLIP,
    config="vision_config",
    megatron="vision_model",
    hf="vision_tower.vision_model",
)
_WIDTH, _NORM = "vision_config.hidden_size", "multi_modal_projector.mm_soft_embed_norm.weight"


def _whole_tower(megatron: str) -> tuple[Part, ...]:
    head = Part(
        name="pooling head",
        megatron=f"{megatron}.head",
        hf=f"{_TOWER.hf}.head",
        when="vision_config.vision_use_head != False",
    )
    return kept_whole(_TOWER, megatron), head


GEMMA3 = multimodal(
    "gemma3",
    "Gemma3",
    language_model(GEMMA3_TEXT, hf="language_model"),
    *_whole_tower("vision_tower"),
    model=(
        Direct(
            megatron="multi_modal_projector.proj.weight",
            hf="multi_modal_projector.mm_input_projection_weight",
            shape=("text_config.hidden_size", _WIDTH),
            transposed=True,
            cut="column",
        ),
        replicated(_NORM, _WIDTH, hf="multi_modal_projector.mm_soft_emb_norm.weight"),
    ),
    producers=("bridge", "megatron-lm"),
    namings=(
        # Under transformers 4, SigLIP's names have this extra level.
        Naming(producers=("bridge",), parts=_whole_tower("vision_tower.vision_model")),
        Naming(
            producers=("mbridge",),
            parts=(_TOWER,),
            renames={
                "multi_modal_projector.proj": "vision_projection.mm_input_projection",
                _NORM: "vision_projection.mm_input_projection.layer_norm_weight",
            },
        ),
    ),
)

FAMILIES = GEMMA, GEMMA2, GEMMA3_TEXT, GEMMA3
