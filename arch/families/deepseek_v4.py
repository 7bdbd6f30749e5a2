"""DeepSeek-V4: compressed attention, hyper-connections, and experts chosen by a token's id.

The Hugging Face names are those of the published files, which have no `model.` prefix.
"""

from unshard.arch import Embedding, GateUp, Head, Linear, Norm, Rule
from unshard.arch.families import hyper_connections
from unshard.arch.families.blocks import exact, layer_is, linear, replicated
from unshard.arch.families.moe import (
    SIGMOID_MOE,
    numbered_experts,
    router,
    router_bias,
)
from unshard.arch.names.megatron import hybrid_naming

_H, _Q, _CORE = "hidden_size", "q_lora_rank", "self_attention.core_attention"
_QUERIES, _GROUPED = "num_attention_heads * head_dim", "o_groups * o_lora_rank"
_SHARED = "n_shared_experts * moe_intermediate_size"
_RATIOS = "{'compressed_sparse_attention': 4, 'heavily_compressed_attention': 128}"
_YARN = (
    "{'rope_type': compressed_rope.rope_type or compressed_rope.type, "
    "'factor': compressed_rope.factor, "
    "'original_max_position_embeddings': "
    "compressed_rope.original_max_position_embeddings or max_position_embeddings, "
    "'beta_fast': compressed_rope.beta_fast or 32, 'beta_slow': compressed_rope.beta_slow or 1, "
    "'mscale': 1.0, 'mscale_all_dim': 1.0}"
)
"""The RoPE scaling of the compressed layers, as Bridge gives it to Megatron."""


def _compressor(megatron: str, hf: str, head: str, when: str) -> tuple[Rule, ...]:
    """Return the rules of the module that pools `ratio` tokens into one key."""
    # In a layer with an indexer the windows overlap, so each token makes two heads.
    width = f"(2 if indexed else 1) * {head}"
    return (
        linear(f"{megatron}.linear_wkv", f"{hf}.wkv", width, _H, "replicated", when),
        linear(f"{megatron}.linear_wgate", f"{hf}.wgate", width, _H, "replicated", when),
        exact(f"{megatron}.ape", f"{hf}.ape", "ratio", width, when=when),
        Norm(megatron=f"{megatron}.norm", hf=f"{hf}.norm", width=head, when=when),
    )


_ATTENTION = (
    Norm(megatron="input_layernorm", hf="attn_norm"),
    Linear(megatron="self_attention.linear_q_down_proj", hf="attn.wq_a", shape=(_Q, _H)),
    Norm(megatron="self_attention.q_layernorm", hf="attn.q_norm", width=_Q),
    Linear(megatron="self_attention.linear_q_up_proj", hf="attn.wq_b", shape=(_QUERIES, _Q)),
    linear("self_attention.linear_kv_proj", "attn.wkv", "head_dim", _H, "column"),
    Norm(megatron="self_attention.kv_layernorm", hf="attn.kv_norm", width="head_dim"),
    replicated(
        "self_attention.linear_o_group_proj",
        *(_GROUPED, f"{_QUERIES} // o_groups"),
        hf="attn.wo_a.weight",
    ),
    Linear(megatron="self_attention.linear_proj", hf="attn.wo_b", shape=(_H, _GROUPED)),
    exact(f"{_CORE}.attn_sink", "attn.attn_sink", "num_attention_heads", cut="column"),
    *_compressor(f"{_CORE}.compressor", "attn.compressor", "head_dim", "ratio"),
    *_compressor(
        f"{_CORE}.indexer.compressor", "attn.indexer.compressor", "index_head_dim", "indexed"
    ),
    *(
        linear(
            f"{_CORE}.indexer.linear_{name}",
            f"attn.indexer.{name}",
            *shape,
            "replicated",
            "indexed",
        )
        for name, shape in (
            ("wq_b", ("index_n_heads * index_head_dim", _Q)),
            ("weights_proj", ("index_n_heads", _H)),
        )
    ),
)
_EXPERTS = (
    Norm(megatron="pre_mlp_layernorm", hf="ffn_norm"),
    router("ffn.gate"),
    router_bias("ffn.gate.bias", "not hashed"),
    exact(
        "mlp.router.tid2eid", "ffn.gate.tid2eid", "vocab_size", "num_experts_per_tok", when="hashed"
    ),
    numbered_experts("ffn.experts", "moe_intermediate_size"),
    GateUp(
        megatron="mlp.shared_experts.linear_fc1",
        gate="ffn.shared_experts.w1",
        up="ffn.shared_experts.w3",
        width=_SHARED,
    ),
    Linear(
        megatron="mlp.shared_experts.linear_fc2", hf="ffn.shared_experts.w2", shape=(_H, _SHARED)
    ),
)
_TWO_LAYERS = hyper_connections.IN_TWO_LAYERS
# A TransformerEngine that has BatchedLinear makes a module of this bare parameter.
_BATCHED = _TWO_LAYERS["renames"] | {"linear_o_group_proj": "linear_o_group_proj.weight"}

DEEPSEEK_V4 = SIGMOID_MOE.derive(
    "deepseek_v4",
    classes="DeepseekV4",
    without=(
        *("self_attention.linear_qkv", "self_attention.k_layernorm", "eh_proj"),
        *("head_dim", "num_key_value_heads", "rope_theta", "rope_scaling", "rotary_percent"),
        *("intermediate_size", "window_size", "moe_router_group_topk"),
        *SIGMOID_MOE.mtp_copies,
    ),
    derivable=False,
    defaults={
        **hyper_connections.DEFAULTS,
        **dict.fromkeys(("layer_types", "mlp_layer_types", "compress_ratios", "compress_rates")),
        **dict.fromkeys(("rope_parameters", "rope_scaling", "n_group", "topk_group")),
        **dict.fromkeys(("partial_rotary_factor", "qk_rope_head_dim")),
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "num_hash_layers": 3,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 128,
        "swiglu_limit": 10.0,
        "rope_theta": 1e4,
        "compress_rope_theta": 1.6e5,
    },
    values={
        "dense": False,
        "predicts": "layer >= num_hidden_layers",
        "by_type": f"(compress_rates or {_RATIOS})[layer_types[layer]] or 0",
        "by_default": "4 if layer > 1 and layer % 2 else 128",
        "by_ratio": "compress_ratios[layer] if compress_ratios else by_default",
        "ratio": "0 if predicts else by_type if layer_types else by_ratio",
        "sparse_by_type": layer_is("compressed_sparse_attention", "by_ratio == 4"),
        "indexed": "ratio and sparse_by_type",
        "hashed_by_type": layer_is("hash_moe", "layer < num_hash_layers", "mlp_layer_types"),
        "hashed": "not predicts and hashed_by_type",
        "attention_letter": "'C' if indexed else 'H' if ratio else 'W'",
        "compressed_rope": "rope_parameters.compress or rope_scaling",
        "yarn": _YARN,
        "rotated_by_share": "int(head_dim * (partial_rotary_factor or 0))",
    },
    model=(
        Embedding(megatron="embedding.word_embeddings", hf="embed"),
        Norm(megatron="decoder.final_layernorm", hf="norm"),
        Head(megatron="output_layer", hf="head"),
        *hyper_connections.head("decoder."),
    ),
    layer_prefix="layers",
    layer=(*_ATTENTION, *_EXPERTS, *hyper_connections.around_modules()),
    stacked=False,
    loaded_names={"attn.indexer.weights_proj.weight": "attn.indexer.scorer.weights_proj.weight"},
    # Some releases keep a draft model there, which no producer trains with the model.
    hf_only=("mtp.*",),
    # ms-swift on megatron-core 0.21 does not save these.
    unsaved=("hc_head_*",),
    mtp=(
        Norm(megatron="enorm", hf="enorm"),
        Norm(megatron="hnorm", hf="hnorm"),
        linear("e_proj", "e_proj", _H, _H, "column"),
        linear("h_proj", "h_proj", _H, _H, "column"),
        Norm(megatron="final_layernorm", hf="norm"),
        *hyper_connections.head(),
    ),
    mtp_prefix="mtp.{depth}",
    mtp_copies={"emb.tok_emb.weight": "embedding", "head.weight": "lm_head"},
    hf_forms={"emb.tok_emb.weight": False, "head.weight": False},
    producers=("swift",),
    namings=(
        hybrid_naming("bridge", "megatron-lm", **_TWO_LAYERS),
        hybrid_naming("bridge", "megatron-lm", **_TWO_LAYERS | {"renames": _BATCHED}),
    ),
    settings={
        "head_dim": "v_head_dim",
        "q_lora_rank": "q_lora_rank",
        "o_groups": "output_projection_groups",
        "o_lora_rank": "output_projection_lora_rank",
        "sliding_window": "csa_window_size",
        "compress_rope_theta": "csa_compress_rotary_base",
        "index_head_dim": "dsa_indexer_head_dim",
        "index_n_heads": "dsa_indexer_n_heads",
        "index_topk": "dsa_indexer_topk",
    },
    expects={
        **hyper_connections.EXPECTS,
        "experimental_attention_variant": "'dsv4_hybrid'",
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "rotary_base": "rope_parameters.main.rope_theta or rope_theta",
        # Only Bridge sets `mscale_all_dim`. ms-swift builds its own rotary tables, and what it
        # records of YaRN is Megatron's default, which the model never uses.
        "rope_scaling": "run if run and 'rope_type' in run and not run.mscale_all_dim else yarn",
        "qk_pos_emb_head_dim": "rotated_by_share or qk_rope_head_dim or head_dim // 8",
        "activation_func_clamp_value": "swiglu_limit",
        "moe_router_score_function": "scoring_func",
        "moe_num_hash_layers": "len([layer for layer in range(num_hidden_layers) if hashed])",
    },
)

FAMILIES = (DEEPSEEK_V4,)
