"""Gemma 4, whose global layers have wider heads, and whose last layers may borrow K and V."""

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
from unshard.arch.families.blocks import gated_mlp, head_norms, layer_is, replicated, same_names
from unshard.arch.families.gemma import GEMMA2
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    language_model,
    module,
    multimodal,
    placed,
    towers_at,
)
from unshard.arch.language.rules import Parallel

_PER_LAYER, _MOE = "hidden_size_per_layer_input", "enable_moe_block"
_BASES = "[local_base, global_base]"
_ALL_LAYERS = f"num_hidden_layers * {_PER_LAYER}"
_ROWS = {
    "q": "num_attention_heads * head_dim",
    **dict.fromkeys("kv", "num_key_value_heads * head_dim"),
}


def _qkv(sections: str, when: str = "True", spare: dict[str, str] | None = None) -> Rule:
    """Return the rule of a QKV matrix that has these `sections`, some of which HF may lack."""
    has = {"q": "True", "k": "has_kv", "v": "has_kv and not k_is_v"}
    return Fused(
        megatron="self_attention.linear_qkv",
        sections={part: _ROWS[part] for part in sections},
        groups="num_key_value_heads",
        modules=tuple(
            Module(hf=f"self_attn.{s}_proj", sections=(s,), when=has[s]) for s in sections
        ),
        spare=spare or {},
        bias="qkv_bias",
        when=when,
    )


def _norms(when: str, names: dict[str, str]) -> tuple[Rule, ...]:
    return tuple(Norm(megatron=megatron, hf=hf, when=when) for megatron, hf in names.items())


def _experts(megatron: str, scales: str) -> tuple[Rule, ...]:
    """Return the rules of the routed experts under the Megatron module `megatron`."""
    stack = "experts.gate_up_proj"
    return (
        replicated(
            f"{megatron}.router.weight",
            "num_experts",
            "hidden_size",
            hf="router.proj.weight",
            when=_MOE,
        ),
        replicated(f"{scales}.scale", "hidden_size", hf="router.scale", when=_MOE),
        replicated(
            f"{scales}.per_expert_scale", "num_experts", hf="router.per_expert_scale", when=_MOE
        ),
        StackedExperts(
            megatron=f"{megatron}.experts",
            gate=stack,
            up=stack,
            down="experts.down_proj",
            width="moe_intermediate_size",
            when=_MOE,
        ),
    )


def _per_layer_inputs(cut: bool) -> tuple[Rule, ...]:
    """Return the rules of the embeddings that feed each layer directly."""
    return tuple(
        Linear(
            megatron=name,
            hf=name,
            shape=shape,
            cut=parallel if cut else "replicated",
            when=_PER_LAYER,
        )
        for name, shape, parallel in _PER_LAYER_MODULES
    )


_PER_LAYER_MODULES: tuple[tuple[str, tuple[str, str], Parallel], ...] = (
    ("per_layer_input_gate", (_PER_LAYER, "hidden_size"), "column"),
    ("per_layer_projection", ("hidden_size", _PER_LAYER), "row"),
)
_MLP_NORM = {"pre_mlp_layernorm": "pre_feedforward_layernorm"}
_DENSE_NORMS = _norms(
    "dense",
    {
        **_MLP_NORM,
        "post_self_attn_layernorm": "post_attention_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    },
)
_SPARSE = (
    *_norms(
        _MOE,
        {
            "self_attention.linear_proj.post_layernorm": "post_attention_layernorm",
            "pre_shared_expert_layernorm": "pre_feedforward_layernorm",
            "pre_mlp_layernorm": "pre_feedforward_layernorm_2",
            "mlp.post_shared_expert_layernorm": "post_feedforward_layernorm_1",
            "mlp.post_moe_layernorm": "post_feedforward_layernorm_2",
            "post_ffn_layernorm": "post_feedforward_layernorm",
        },
    ),
    *gated_mlp("mlp.shared_experts", "mlp", when=_MOE),
    *_experts("mlp", "mlp.router"),
)
_UNUSED_NORM = Unused(
    megatron="self_attention.k_layernorm.weight", shape=("head_dim",), filler=1.0, when="not has_kv"
)
_DIST_KEYS = {
    "self_attention": "self_attention_{'sliding' if sliding else 'global'}",
    "input_layernorm": "{'input_layernorm' if dense else ''}",
    "pre_mlp_layernorm": "{'pre_mlp_layernorm' if dense else ''}",
}

# ms-swift keeps more of HF's names, has no rows that HF lacks, and has the experts beside the MLP.
_SWIFT = Naming(
    producers=("swift",),
    without=(*(rule.megatron for rule in (*_DENSE_NORMS, *_SPARSE, _UNUSED_NORM)), *_DIST_KEYS),
    renames={
        "per_layer_embedding": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    },
    values={"has_kv": "not borrows"},
    stacked=False,
    layer=(
        _qkv("qkv", "not (borrows or k_is_v)"),
        _qkv("qk", "k_is_v and not borrows"),
        _qkv("q", "borrows"),
        *gated_mlp("mlp", "mlp"),
        *_per_layer_inputs(cut=True),
        *_norms("True", {"input_layernorm": "input_layernorm", **_MLP_NORM}),
        *_norms("True", same_names("post_attention_layernorm", "post_feedforward_layernorm")),
        *_norms(_MOE, same_names("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")),
        *_norms(_MOE, {"experts_mlp.pre_feedforward_layernorm_2": "pre_feedforward_layernorm_2"}),
        *_experts("experts_mlp", "experts_mlp"),
    ),
)

GEMMA4_TEXT = GEMMA2.derive(
    "gemma4_text",
    classes="Gemma4Text",
    class_names={"lm": "Gemma4ForCausalLM"},
    without=(
        *("rope_theta", "rope_scaling", "rotary_percent", "head_dim", "num_key_value_heads"),
        *("qk_layernorm", "query_pre_attn_scalar", "attn_logit_softcapping"),
        "mlp.linear_fc2.post_layernorm",
    ),
    zero_centered=False,
    derivable=False,
    producers=("bridge", "megatron-lm"),
    namings=(_SWIFT,),
    # E2B and E4B are published with K and V in the layers that borrow theirs. They are never read.
    hf_forms={"keeps_unused_kv": False},
    defaults={
        **dict.fromkeys(("attention_k_eq_v", _MOE, "use_double_wide_mlp"), False),
        **dict.fromkeys(("num_global_key_value_heads", "per_layer_config", "rope_parameters")),
        **dict.fromkeys(("final_logit_softcapping", "num_experts", "top_k_experts")),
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
        # transformers 5 lists what differs in each layer; the Hub has the `global` fields.
        "own": "per_layer_config[layer]",
        "wide": "not sliding and per_layer_config is None",
        "head_dim": "own.head_dim or (global_head_dim if wide else head_dim)",
        "fewer_heads": "k_is_v and num_global_key_value_heads",
        "num_key_value_heads": "own.num_key_value_heads or fewer_heads or num_key_value_heads",
        "k_is_v": "attention_k_eq_v and not sliding",
        "borrows": "layer >= num_hidden_layers - num_kv_shared_layers",
        "has_kv": "keeps_unused_kv or not borrows",
        "intermediate_size": "intermediate_size * (2 if use_double_wide_mlp and borrows else 1)",
        "dense": f"not {_MOE}",
        "local_base": "rope_parameters.sliding_attention.rope_theta or 1e4",
        "global_base": "rope_parameters.full_attention.rope_theta or 1e6",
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
        _qkv("qkv", spare={"k": "", "v": "k"}),
        head_norms(when=True)[0],
        head_norms(when="has_kv")[1],
        _UNUSED_NORM,
        replicated("layer_scalar", "1"),
        *_per_layer_inputs(cut=False),
        *_norms(_PER_LAYER, same_names("post_per_layer_input_norm")),
        *_DENSE_NORMS,
        *_SPARSE,
    ),
    stacked="not (dense and use_double_wide_mlp)",
    dist_keys=_DIST_KEYS,
    expects={
        "softmax_scale": 1.0,
        "num_moe_experts": f"{_MOE} and num_experts",
        "moe_router_topk": f"top_k_experts if {_MOE} else run",
        **same_names("num_kv_shared_layers", "attention_k_eq_v"),
        "sliding_window_rope_base": "local_base",
        "full_attention_rope_base": "global_base",
        # Only Bridge's MoE records both rotary bases. Other runs record one that is unused.
        "rotary_base": f"run if dense or run in {_BASES} else {_BASES}",
    },
)

_TOWERS = (
    module(
        "vision tower",
        "model.vision_tower",
        "vision_config",
        layers="vision_config.num_hidden_layers or 16",
    ),
    module("vision projector", "model.embed_vision", "vision_config"),
    module(
        "audio tower",
        "model.audio_tower",
        "audio_config",
        layers="audio_config.num_hidden_layers or 12",
    ),
    module("audio projector", "model.embed_audio", "audio_config"),
)
_OPTIONAL = {"vision_config": None, "audio_config": None}
GEMMA4 = multimodal(
    "gemma4",
    "Gemma4",
    language_model(GEMMA4_TEXT, moved=IN_MODEL),
    *_TOWERS,
    defaults=_OPTIONAL,
    namings=towers_at(*_TOWERS, swift=IN_SWIFT),
)

# The 12B model, which has no towers and no per-layer inputs.
_UNIFIED_TEXT = GEMMA4_TEXT.derive(
    "gemma4_unified_text", defaults={_PER_LAYER: 0, "sliding_window": 1024}
)
_EMBEDDERS = (
    Part(
        name="patch embedder",
        megatron="embed_vision",
        hf="model.vision_embedder",
        when="vision_config",
    ),
    _TOWERS[1].model_copy(update={"megatron": "embed_vision.multimodal_embedder"}),
    _TOWERS[3],
)
GEMMA4_UNIFIED = multimodal(
    "gemma4_unified",
    "Gemma4Unified",
    language_model(_UNIFIED_TEXT, moved=IN_MODEL),
    *placed(_EMBEDDERS, IN_SWIFT),
    defaults=_OPTIONAL,
    producers=("swift",),
)

FAMILIES = GEMMA4_TEXT, GEMMA4, GEMMA4_UNIFIED
