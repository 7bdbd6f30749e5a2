"""Google's Gemma."""

from unshard.arch import (
    Direct,
    Fused,
    Linear,
    Module,
    Naming,
    Norm,
    Part,
    Rule,
    StackedExperts,
    Unused,
)
from unshard.arch.families.blocks import (
    FULL_LAYERS,
    attention,
    head_norms,
    layer_is,
    norms_after,
    norms_after_as,
    plain_mlp,
)
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import shared_expert
from unshard.arch.families.towers import VIT, kept_whole, multimodal

GEMMA = LLAMA.derive(
    "gemma",
    classes="Gemma",
    # The first configs say `gelu`, and mean its tanh form.
    without=("hidden_act", "mlp_bias"),
    defaults={"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": True},
    values={"mlp_bias": False},
    zero_centered=True,
    expects={"activation": "'gelu_pytorch_tanh'"},
    from_run={"hidden_act": "'gelu_pytorch_tanh' if activation == 'fast_gelu' else activation"},
)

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
        *norms_after("post_attention_layernorm", "post_feedforward_layernorm"),
    ),
    namings=(
        Naming(
            producers=("mbridge",),
            renames=norms_after_as("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
    ),
    expects={
        "softmax_scale": "query_pre_attn_scalar ** -0.5",
        # Megatron-Bridge chooses the layers in code, and then records none.
        "full_attention_layers": f"run and {FULL_LAYERS}",
        **{
            name: name
            for name in (
                "query_pre_attn_scalar",
                "attn_logit_softcapping",
                "final_logit_softcapping",
            )
        },
    },
    from_run={
        "sliding_window": "window_size",
        **{
            name: name
            for name in (
                "query_pre_attn_scalar",
                "attn_logit_softcapping",
                "final_logit_softcapping",
            )
        },
    },
)

GEMMA3_TEXT = GEMMA2.derive(
    "gemma3_text",
    classes="Gemma3Text",
    class_names={"lm": "Gemma3ForCausalLM"},
    without=("rope_theta", "rope_scaling", "attn_logit_softcapping", "final_logit_softcapping"),
    defaults={
        # The Hub's multimodal configs leave out whatever has its default.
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
        "rotary_base": (
            "run if run in [rope_theta, rope_local_base_freq] else [rope_local_base_freq, "
            "rope_theta]"
        ),
        "rope_scaling_factor": "rope_scaling.factor or 1",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    from_run={
        "query_pre_attn_scalar": "int(softmax_scale ** -2 + 0.5)",
        "rope_local_base_freq": "rotary_base[0]",
        "rope_theta": "rotary_base[1]",
        "rope_scaling": (
            "{'rope_type': 'linear', 'factor': rope_scaling_factor} if rope_scaling_factor != 1 "
            "else None"
        ),
        "layer_types": (
            "['sliding_attention' if layer % (interleaved_attn_pattern[0] + "
            "interleaved_attn_pattern[1]) < interleaved_attn_pattern[0] else 'full_attention' for "
            "layer in range(num_layers)]"
        ),
    },
)


def _same(name: str, *shape: str, hf: str = "", when: str = "True") -> Rule:
    return Direct(megatron=name, hf=hf or name, shape=shape, cut="replicated", when=when)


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
        _same(
            "conv1.weight",
            "hidden_size",
            "num_channels",
            "patch_size",
            "patch_size",
            hf="embeddings.patch_embedding.weight",
        ),
        _same("conv1.bias", "hidden_size", hf="embeddings.patch_embedding.bias"),
        _same(
            "position_embeddings.weight",
            "(image_size // patch_size) ** 2",
            "hidden_size",
            hf="embeddings.position_embedding.weight",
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
_WIDTH = "vision_config.hidden_size"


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
    GEMMA3_TEXT,
    hf="language_model",
    parts=_whole_tower("vision_tower"),
    model=(
        Direct(
            megatron="multi_modal_projector.proj.weight",
            hf="multi_modal_projector.mm_input_projection_weight",
            shape=("text_config.hidden_size", _WIDTH),
            transposed=True,
            cut="column",
        ),
        _same(
            "multi_modal_projector.mm_soft_embed_norm.weight",
            _WIDTH,
            hf="multi_modal_projector.mm_soft_emb_norm.weight",
        ),
    ),
    producers=("bridge", "megatron-lm"),
    namings=(
        # SigLIP has this level more under transformers 4.
        Naming(producers=("bridge",), parts=_whole_tower("vision_tower.vision_model")),
        Naming(
            producers=("mbridge",),
            parts=(_TOWER,),
            renames={
                "multi_modal_projector.proj": "vision_projection.mm_input_projection",
                "multi_modal_projector.mm_soft_embed_norm.weight": (
                    "vision_projection.mm_input_projection.layer_norm_weight"
                ),
            },
        ),
    ),
)

_PER_LAYER, _MOE = "hidden_size_per_layer_input", "enable_moe_block"
_ALL_LAYERS, _KV = f"num_hidden_layers * {_PER_LAYER}", "num_key_value_heads * head_dim"
_STACK = "experts.gate_up_proj"

GEMMA4_TEXT = GEMMA2.derive(
    "gemma4_text",
    classes="Gemma4Text",
    class_names={"lm": "Gemma4ForCausalLM"},
    without=(
        "rope_theta",
        "rope_scaling",
        "head_dim",
        "num_key_value_heads",
        "qk_layernorm",
        "num_moe_experts",
        "query_pre_attn_scalar",
        "attn_logit_softcapping",
        "rotary_percent",
        "mlp.linear_fc2.post_layernorm",
    ),
    zero_centered=False,
    derivable=False,
    namings=(),
    defaults={
        **dict.fromkeys(("attention_k_eq_v", _MOE, "use_double_wide_mlp"), False),
        **dict.fromkeys(
            (
                "num_global_key_value_heads",
                "final_logit_softcapping",
                "per_layer_config",
                "rope_parameters",
                "num_experts",
                "top_k_experts",
            )
        ),
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "num_kv_shared_layers": 0,
        _PER_LAYER: 256,
        "vocab_size_per_layer_input": 262144,
        "layer": 0,
    },
    values={
        "sliding": layer_is(
            "sliding_attention", "(layer + 1) % 6 and layer + 1 < num_hidden_layers"
        ),
        "head_dim": (
            "per_layer_config[layer].head_dim or (head_dim if sliding or per_layer_config is not "
            "None else global_head_dim)"
        ),
        "num_key_value_heads": (
            "per_layer_config[layer].num_key_value_heads or (k_is_v and "
            "num_global_key_value_heads) or num_key_value_heads"
        ),
        "k_is_v": "attention_k_eq_v and not sliding",
        "borrows": "layer >= num_hidden_layers - num_kv_shared_layers",
        "intermediate_size": "intermediate_size * (2 if use_double_wide_mlp and borrows else 1)",
        "dense": f"not {_MOE}",
    },
    model=(
        Direct(
            megatron="per_layer_embedding.weight",
            hf="model.embed_tokens_per_layer.weight",
            shape=("vocab_size_per_layer_input", _ALL_LAYERS),
            cut="column",
            when=_PER_LAYER,
        ),
        Linear(
            megatron="per_layer_model_proj",
            hf="model.per_layer_model_projection",
            shape=(_ALL_LAYERS, "hidden_size"),
            cut="column",
            when=_PER_LAYER,
        ),
        Norm(
            megatron="per_layer_proj_norm",
            hf="model.per_layer_projection_norm",
            width=_PER_LAYER,
            when=_PER_LAYER,
        ),
    ),
    layer=(
        Fused(
            megatron="self_attention.linear_qkv",
            sections={"q": "num_attention_heads * head_dim", "k": _KV, "v": _KV},
            groups="num_key_value_heads",
            modules=(
                Module(hf="self_attn.q_proj", sections=("q",)),
                Module(hf="self_attn.k_proj", sections=("k",), when="not borrows"),
                Module(hf="self_attn.v_proj", sections=("v",), when="not (borrows or k_is_v)"),
            ),
            spare={"k": "", "v": "k"},
            bias="qkv_bias",
        ),
        head_norms(when=True)[0],
        head_norms(when="not borrows")[1],
        Unused(
            megatron="self_attention.k_layernorm.weight",
            shape=("head_dim",),
            filler=1.0,
            when="borrows",
        ),
        _same("layer_scalar", "1"),
        *(
            _same(f"{name}.weight", *shape, when=_PER_LAYER)
            for name, *shape in (
                ("per_layer_input_gate", _PER_LAYER, "hidden_size"),
                ("per_layer_projection", "hidden_size", _PER_LAYER),
                ("post_per_layer_input_norm", "hidden_size"),
            )
        ),
        *(
            Norm(megatron=megatron, hf=hf, when=when)
            for megatron, hf, when in (
                ("post_self_attn_layernorm", "post_attention_layernorm", "dense"),
                ("pre_mlp_layernorm", "pre_feedforward_layernorm", "dense"),
                ("post_mlp_layernorm", "post_feedforward_layernorm", "dense"),
                ("self_attention.linear_proj.post_layernorm", "post_attention_layernorm", _MOE),
                ("pre_shared_expert_layernorm", "pre_feedforward_layernorm", _MOE),
                ("pre_mlp_layernorm", "pre_feedforward_layernorm_2", _MOE),
                ("mlp.post_shared_expert_layernorm", "post_feedforward_layernorm_1", _MOE),
                ("mlp.post_moe_layernorm", "post_feedforward_layernorm_2", _MOE),
                ("post_ffn_layernorm", "post_feedforward_layernorm", _MOE),
            )
        ),
        *shared_expert("mlp", "intermediate_size", _MOE),
        _same(
            "mlp.router.weight", "num_experts", "hidden_size", hf="router.proj.weight", when=_MOE
        ),
        _same("mlp.router.scale", "hidden_size", hf="router.scale", when=_MOE),
        _same(
            "mlp.router.per_expert_scale", "num_experts", hf="router.per_expert_scale", when=_MOE
        ),
        StackedExperts(
            megatron="mlp.experts",
            gate=_STACK,
            up=_STACK,
            down="experts.down_proj",
            width="moe_intermediate_size",
            when=_MOE,
        ),
    ),
    stacked=True,
    dist_keys={
        "self_attention": "self_attention_{'sliding' if sliding else 'global'}",
        **{
            norm: f"{{'{norm}' if dense else ''}}"
            for norm in ("input_layernorm", "pre_mlp_layernorm")
        },
    },
    expects={
        "softmax_scale": 1.0,
        "num_moe_experts": f"{_MOE} and num_experts",
        "moe_router_topk": f"top_k_experts if {_MOE} else run",
        "num_kv_shared_layers": "num_kv_shared_layers",
        "attention_k_eq_v": "attention_k_eq_v",
        "sliding_window_rope_base": "rope_parameters.sliding_attention.rope_theta or 1e4",
        "full_attention_rope_base": "rope_parameters.full_attention.rope_theta or 1e6",
        # The dense model records its two bases under those names, and leaves this one unused.
        "rotary_base": (
            "run if dense else [rope_parameters.sliding_attention.rope_theta or 1e4, "
            "rope_parameters.full_attention.rope_theta or 1e6]"
        ),
    },
)

FAMILIES = GEMMA, GEMMA2, GEMMA3_TEXT, GEMMA3, GEMMA4_TEXT
