"""Z.ai's GLM-5-Next: delta attention, sparse attention over pooled keys, and hyper-connections."""

from unshard.arch import Fused, Joined, Module, Naming, Norm, Rule
from unshard.arch.families import hyper_connections
from unshard.arch.families.blocks import exact, layer_is, linear, replicated, two_layers
from unshard.arch.families.deepseek import indexer
from unshard.arch.families.glm import GLM_MOE_DSA
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    language_model,
    module,
    multimodal,
    towers_at,
)
from unshard.arch.language.expr import Expr
from unshard.arch.language.rules import Parallel

_H, _WIDTH = "hidden_size", "delta_heads * delta_head_dim"
_POOL = (
    "self_attention.core_attention.indexer.index_kpool_compress",
    "self_attn.indexer.index_kpool_compress",
)


def _sectioned(megatron: str, hf: str, *columns: Expr, keep_dtype: bool = False) -> Rule:
    """Return the rule of a module that has a section for each of HF's q, k and v modules."""
    sections = "query", "key", "value"
    return Fused(
        megatron=f"self_attention.{megatron}",
        sections=dict.fromkeys(sections, _WIDTH),
        modules=tuple(Module(hf=f"self_attn.{s[0]}_{hf}", sections=(s,)) for s in sections),
        columns=columns,
        keyed=True,
        keep_dtype=keep_dtype,
        when="linear",
    )


def _projection(megatron: str, hf: str, rows: str, columns: str, cut: Parallel) -> Rule:
    return linear(f"self_attention.{megatron}", f"self_attn.{hf}", rows, columns, cut, "linear")


_DELTA_ATTENTION = (
    _sectioned("in_proj", "proj", _H),
    _sectioned("conv1d", "conv1d", 1, "delta_kernel", keep_dtype=True),
    _projection("beta_proj", "b_proj", "delta_heads", _H, "column"),
    *(
        _projection(name, name, "delta_head_dim", _H, "replicated")
        for name in ("f_a_proj", "g_a_proj")
    ),
    *(
        _projection(name, name, _WIDTH, "delta_head_dim", "column")
        for name in ("f_b_proj", "g_b_proj")
    ),
    _projection("out_proj", "o_proj", _H, _WIDTH, "row"),
    Norm(
        megatron="self_attention.out_norm",
        hf="self_attn.o_norm",
        width="delta_head_dim",
        when="linear",
    ),
    exact("self_attention.A_log", "self_attn.A_log", "delta_heads", cut="column", when="linear"),
    exact("self_attention.dt_bias", "self_attn.dt_bias", _WIDTH, cut="column", when="linear"),
)
_SPARSE_ATTENTION = (
    *(
        rule.model_copy(update={"when": f"not linear and ({rule.when})"})
        for rule in GLM_MOE_DSA.layer
        if rule.megatron.startswith("self_attention.") and rule not in indexer("indexes")
    ),
    *indexer("pools"),
    exact(f"{_POOL[0]}_ape", f"{_POOL[1]}_ape", "index_kpool", "index_head_dim", when="pools"),
    replicated(f"{_POOL[0]}_gate", "index_head_dim", _H, hf=f"{_POOL[1]}_gate", when="pools"),
)
_CONNECTIONS = hyper_connections.around_modules("not predicts")

# Bridge gives an MTP layer hyper-connections, and a matrix for each half of its input.
_BRIDGE = Naming(
    producers=("bridge",),
    without=("eh_proj",),
    layer=(*_CONNECTIONS, *hyper_connections.only_in_megatron("predicts")),
    mtp=(
        Joined(
            megatron="e_proj.weight",
            followed_by=("h_proj.weight",),
            hf="eh_proj.weight",
            shape=(_H, _H),
            along="columns",
            cut="column",
        ),
    ),
)
# ms-swift's MTP layer has no hyper-connections, so no `inner_layer` wraps its modules.
_UNWRAPPED = {
    name: name
    for number, modules in enumerate(
        (("input_layernorm", "self_attention"), ("pre_mlp_layernorm", "mlp"))
    )
    for name in (f"transformer_layer.layers.{number}.{module}" for module in modules)
}
_SWIFT = Naming(
    producers=("swift",),
    renames=_UNWRAPPED,
    # ms-swift exports these in the model's dtype, which is also how transformers loads them.
    layer=tuple(
        rule.model_copy(update={"keep_dtype": False, "model_dtype": True})
        for rule in (*_CONNECTIONS, *_SPARSE_ATTENTION)
        if rule.megatron.endswith(("mapping_proj.weight", "compress_ape"))
    ),
)
_TEXT = GLM_MOE_DSA.derive(
    "glm5_next_text",
    without=(*("rope_theta", "rope_scaling", "dsa_indexer_rope_interleaved", "rope_interleave"),),
    derivable=False,
    defaults={
        **hyper_connections.DEFAULTS,
        **dict.fromkeys(("layer_types", "linear_attn_config")),
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 0,
        "index_kpool": 16,
        "swiglu_limit": 10.0,
        "linear_head_dim": 128,
        "linear_num_heads": 64,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
    },
    values={
        "predicts": "layer >= num_hidden_layers",
        "linear_by_type": layer_is("linear_attention", "layer % 4 != 3"),
        "linear": "not predicts and linear_by_type",
        "pools": "not linear and indexes",
        "delta_heads": "linear_attn_config.num_heads or linear_num_heads",
        "delta_head_dim": "linear_attn_config.head_dim or linear_head_dim",
        "delta_kernel": "linear_attn_config.short_conv_kernel_size or linear_conv_kernel_dim",
        "attention_letter": "'K' if linear else 'D'",
    },
    layer=(*_DELTA_ATTENTION, *_SPARSE_ATTENTION, *_CONNECTIONS),
    producers=(),
    namings=(),
    settings={"index_kpool": "dsa_indexer_kpool"},
    expects={
        **hyper_connections.EXPECTS,
        "position_embedding_type": "run or 'none'",  # No channel is rotated, whatever this says.
        "activation_func_clamp_value": "swiglu_limit",
        "kda_lower_bound": "linear_attn_config.gate_lower_bound or linear_lower_bound or run",
        "linear_num_key_heads": "delta_heads",
        "linear_num_value_heads": "delta_heads",
        "linear_key_head_dim": "delta_head_dim",
        "linear_value_head_dim": "delta_head_dim",
    },
)
_IN_TWO_LAYERS = two_layers(_TEXT, **hyper_connections.IN_TWO_LAYERS).derive(
    _TEXT.name,
    namings=(_BRIDGE, _SWIFT),
)
_TOWER = module("vision tower", "model.visual", blocks="vision_config.depth or 24")

GLM5_NEXT = multimodal(
    "glm5_next",
    "Glm5Next",
    language_model(_IN_TWO_LAYERS, moved=IN_MODEL),
    _TOWER,
    producers=("bridge",),
    namings=towers_at(_TOWER, swift=IN_SWIFT),
)

FAMILIES = (GLM5_NEXT,)
