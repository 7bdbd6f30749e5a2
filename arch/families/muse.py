"""Meta's Muse models, whose attention has an output gate with a projection of its own."""

from unshard.arch import Linear, Naming, Norm, Part
from unshard.arch.families.blocks import (
    FULL_LAYERS,
    GATED_QKV,
    NO_ROPE,
    UNFUSED_NORMS,
    exact,
    layer_is,
    replicated,
    two_layers,
)
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import BIASED_MOE, fp32_router, latent_projections, stacked_experts
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    language_model,
    module,
    multimodal,
    placed,
)

_WINDOW = {
    "window": "sliding_window",
    "usually_local": "(num_hidden_layers - 1 - layer) % 4",
    "sliding": layer_is("sliding_attention", "usually_local"),
    "rotates": "layer_rope_theta[layer] if layer_rope_theta else usually_local",
}
_SCALES = {"output_multiplier": "output_multiplier", "post_norm_eps": "post_norm_epsilon"}
_SOFTMAX_SCALE = "qk_scale_factor / head_dim ** 0.5"
# HF's last norm is a plain scale, though its other norms are zero-centred.
_LAST_NORM = Norm(megatron="decoder.final_layernorm", hf="model.norm", like_others=False)

_GLIMMER_IN_BRIDGE = Naming(
    producers=("bridge",),
    without=("decoder.final_layernorm.weight", "self_attention.gate_proj"),
    model=(_LAST_NORM,),
    layer=(GATED_QKV,),
    renames={
        "decoder.final_layernorm": "decoder.final_norm",
        "post_attention_layernorm": "self_attention.post_layernorm",
        "post_feedforward_layernorm": "mlp.post_layernorm",
    },
    dist_keys=UNFUSED_NORMS,
    stacked=False,
)
_GLIMMER_TEXT = LLAMA.derive(
    "muse_glimmer_text",
    defaults={
        "layer_rope_theta": None,
        "final_logit_softcapping": 20.0,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "layer_types": None,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
        "post_norm_eps": 1e-8,
    },
    values=_WINDOW,
    zero_centered=True,
    without=("decoder.final_layernorm",),
    # ms-swift stores the last norm as HF does, though the run is zero-centred.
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
    producers=("swift",),
    namings=(_GLIMMER_IN_BRIDGE,),
    settings=_SCALES,
    expects={
        "full_attention_layers": FULL_LAYERS,
        # ms-swift's own layers do all this, and Bridge has Megatron's do it.
        "attention_output_gate": "run",
        "qk_layernorm": "run",
        "softmax_scale": f"run and {_SOFTMAX_SCALE}",
        "no_rope_freq": f"run and {NO_ROPE}",
        "final_logit_softcapping": "final_logit_softcapping",
    },
)
_TOWERS = (
    module("vision tower", "model.vision_tower"),
    module("adapter", "model.vision_adapter"),
    module("projector", "model.vision_projection"),
)

MUSE_GLIMMER = multimodal(
    "muse_glimmer",
    "MuseGlimmer",
    language_model(_GLIMMER_TEXT, moved=IN_MODEL),
    *placed(_TOWERS, IN_SWIFT),
    producers=("swift",),
    namings=(
        Naming(
            producers=("bridge",),
            parts=_TOWERS,
            renames={
                f"language_model.{top}": top for top in ("embedding", "decoder", "output_layer")
            },
        ),
    ),
)

_LATENT = "moe_hidden_size"
_SPARK = BIASED_MOE.derive(
    "muse_spark_text",
    classes="MuseSparkText",
    class_names={"lm": "MuseSparkForCausalLM"},
    without=("mlp.router",),
    defaults={
        **dict.fromkeys(("layer_types", "layer_rope_theta")),
        "num_key_value_heads": 16,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 2048,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "final_logit_softcapping": 20.0,
        "qk_scale_factor": 5.4730064863875,
        "output_multiplier": 0.1767766952966369,
        "post_norm_eps": 1e-8,
        "residual_gate_temperature": 0.3,
    },
    values=_WINDOW,
    zero_centered=True,
    model=(_LAST_NORM,),
    layer=(
        GATED_QKV,
        exact("self_attn_bda.gate", "post_attention_residual_gate.gate", "hidden_size"),
        Norm(megatron="pre_mlp_layernorm", hf="pre_feedforward_layernorm"),
        fp32_router("mlp.gate"),
        *latent_projections("mlp.pre_expert_proj", "mlp.post_expert_proj", _LATENT),
        replicated("mlp.pre_expert_norm.weight", _LATENT),
        stacked_experts(_LATENT),
        replicated("mlp.experts.post_expert_norm.weight", _LATENT),
        Norm(megatron="mlp_bda.post_norm", hf="post_feedforward_layernorm"),
        exact("mlp_bda.gate", "post_feedforward_residual_gate.gate", "hidden_size"),
    ),
    settings={
        _LATENT: "moe_latent_size",
        "final_logit_softcapping": "final_logit_softcapping",
        **_SCALES,
        "residual_gate_temperature": "residual_gate_temperature",
    },
    expects={
        "attention_output_gate": True,
        "softmax_scale": _SOFTMAX_SCALE,
        "full_attention_layers": FULL_LAYERS,
        "no_rope_freq": NO_ROPE,
    },
)
MUSE_SPARK_TEXT = two_layers(_SPARK, mlp=("mlp_bda",), dist_keys=UNFUSED_NORMS)
MUSE_SPARK = multimodal(
    "muse_spark",
    "MuseSpark",
    Part(name="text", spec=MUSE_SPARK_TEXT, config="text_config", moved=IN_MODEL),
    *_TOWERS,
    module("audio tower", "model.audio_tower"),
)

FAMILIES = MUSE_GLIMMER, MUSE_SPARK_TEXT, MUSE_SPARK
