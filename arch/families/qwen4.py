"""Qwen4: Qwen3.5's attention between gated residual streams, and a table of n-gram embeddings."""

from unshard.arch import Blocks, Naming, Norm, Rule, Spec
from unshard.arch.families import delta_net as net
from unshard.arch.families.blocks import attention, exact, linear, replicated
from unshard.arch.families.qwen_next import QWEN3_5_MOE_TEXT
from unshard.arch.families.qwen_vl import QWEN3_5_TOWER, tower
from unshard.arch.families.towers import IN_MODEL, language_model, multimodal, towers_at

_H, _STREAMS, _TABLE = "hidden_size", "hc_count * hidden_size", "ple.ple_embedding"


def _mixer(megatron: str, hf: str) -> tuple[Rule, ...]:
    """Return the rules of the module that mixes the residual streams into one."""
    shapes = {"down": ("hc_lowrank", _STREAMS), "up": (_STREAMS, "hc_lowrank")}
    return (
        Norm(megatron=f"{megatron}.hc_norm", hf=f"{hf}.hc_norm", width=_STREAMS),
        *(
            linear(
                f"{megatron}.input_mix_weight_{way}",
                f"{hf}.input_mix_weight_{way}",
                *shape,
                "replicated",
            )
            for way, shape in shapes.items()
        ),
    )


def _connection(name: str) -> tuple[Rule, ...]:
    """Return the rules of a mixer, and of the gate that adds a module's output to each stream."""
    return *_mixer(name, name), replicated(
        f"{name}.block_inject_weight.weight", "hc_count", _STREAMS
    )


_NGRAMS = (
    Blocks(
        megatron=f"{_TABLE}.ngram_embedding.weight",
        hf=f"{_TABLE}.ngram_embedding.shard_{{block}}.weight",
        loaded_as=f"{_TABLE}.ngram_embedding.weight",
        shape=("table_rows", "ple_width // ngram_heads"),
        count="split_ngram_parts",
        cut="column",
        when="embeds",
    ),
    *(
        exact(f"{_TABLE}.{name}", f"{_TABLE}.{name}", size, when="embeds")
        for name, size in (
            ("layer_multipliers", "ngram_size"),
            ("ngram_heads_offsets", "ngram_heads"),
            ("ngram_heads_vocab_sizes", "ngram_heads"),
        )
    ),
    replicated("ple.key_proj.weight", _STREAMS, "ple_width", when="embeds"),
    replicated("ple.value_proj.weight", _H, "ple_width", when="embeds"),
    replicated("ple.conv1d.weight", _STREAMS, "1", "ple_conv_kernel_size", when="embeds"),
    *(
        replicated(f"ple.norm_{name}.weight", _STREAMS, when="embeds")
        for name in ("conv", "key", "query")
    ),
)
_INDEXER_SIZES = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
"""Qwen4-MoE's defaults. Qwen4-Exp has an indexer only if its config gives these fields."""
_INDEXER = (
    linear(
        "self_attention.indexer.index_qk_proj",
        "self_attn.indexer.index_qk_proj",
        *("(indexer_n_heads + indexer_kv_heads) * indexer_head_dim", _H, "replicated", "indexes"),
    ),
    *(
        Norm(
            megatron=f"self_attention.indexer.{part}_layernorm",
            hf=f"self_attn.indexer.{part}_layernorm",
            width="indexer_head_dim",
            when="indexes",
        )
        for part in "qk"
    ),
)
_BRIDGE_NAMES = {
    "attn_hyper_connection": "self_attention_hyper_connection",
    "decoder.hyper_connection_mixer": "decoder.final_norm",
    "ple": "per_layer_embedding",
}
# As in its Qwen3.5, ms-swift keeps HF's order of queries and gates, and groups by key head.
_SWIFT_RULES = attention("self_attn", "not linear", query_dim="2 * head_dim")[0], net.PLAIN_NORM
_SWIFT = tuple(
    Naming(
        producers=("swift",),
        values={"stored_groups": "linear_num_key_heads"},
        layer=(*_SWIFT_RULES, *inputs),
        without=(net.NORM, *_BRIDGE_NAMES, *replaced),
    )
    # The input projection is in two modules, unless `linear_decoupled_in_proj` is switched off.
    for inputs, replaced in ((net.in_two(net.APART), (net.INPUT,)), ((), ()))
)

QWEN4_EXP_TEXT = QWEN3_5_MOE_TEXT.derive(
    "qwen4_exp_text",
    classes="Qwen4ExpText",
    class_names={"lm": "Qwen4ExpForCausalLM"},
    without=(
        "input_layernorm",
        "pre_mlp_layernorm",
        "decoder.final_layernorm",
        "final_layernorm",
        "eh_proj",
    ),
    derivable=False,
    defaults={
        **dict.fromkeys(
            ("ple_layer_ids", "ple_embed_dim", "mtp_num_hidden_layers", "num_mtp_layers")
        ),
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
        "output_gate_type": None,
        **dict.fromkeys(_INDEXER_SIZES),
    },
    values={
        "mtp_num_hidden_layers": (
            "num_mtp_layers if mtp_num_hidden_layers is None else mtp_num_hidden_layers"
        ),
        "norm_topk_prob": "norm_topk_prob",
        "indexes": "not linear and indexer_n_heads",
        "embeds": "layer + 1 in (ple_layer_ids or [])",
        "ple_width": "ple_embed_dim or hidden_size",
        "ngram_heads": "(ngram_size - 1) * heads_per_ngram",
        # Each head of each table has as many rows as the next prime that no head has used.
        "earlier_heads": "ngram_heads * len([n for n in ple_layer_ids if n <= layer])",
        "earlier_rows": "sum(primes(ngram_vocab_size_base, earlier_heads))",
        "rows_so_far": "sum(primes(ngram_vocab_size_base, earlier_heads + ngram_heads))",
        "used_rows": "rows_so_far - earlier_rows",
        "table_rows": "used_rows + -used_rows % make_ngram_vocab_size_divisible_by",
    },
    model=_mixer("decoder.hyper_connection_mixer", "model.hyper_connection_mixer"),
    layer=(
        *_connection("attn_hyper_connection"),
        *_connection("mlp_hyper_connection"),
        *_INDEXER,
        *_NGRAMS,
    ),
    hf_forms={"stacks_mtp_experts": True},
    # By default ms-swift keeps the table frozen in host memory.
    unsaved=("*.ngram_embedding.shard_*",),
    mtp=(
        Norm(megatron="hnorm", hf="pre_fc_norm_hidden", width=_STREAMS),
        linear("e_proj", "fc_embedding", _H, _H, "column"),
        linear("h_proj", "fc_hidden", _H, _H, "column"),
        *_mixer("hyper_connection_mixer", "hyper_connection_mixer"),
    ),
    producers=("bridge",),
    renames=_BRIDGE_NAMES,
    namings=_SWIFT,
    settings={field: f"qsa_{field}" for field in ("indexer_budget", "indexer_compress_ratio")},
    expects={"linear_attention_output_gate_activation": "output_gate_type or 'silu'"},
)


def _with_vision(name: str, classes: str, text: Spec) -> Spec:
    built = tower(QWEN3_5_TOWER, "model.visual")
    namings = towers_at(built, swift="visual.visual")
    language = language_model(text, moved=IN_MODEL)
    return multimodal(name, classes, language, built, namings=namings)


QWEN4_EXP = _with_vision("qwen4_exp", "Qwen4Exp", QWEN4_EXP_TEXT)
QWEN4_MOE = _with_vision(
    "qwen4_moe", "Qwen4Moe", QWEN4_EXP_TEXT.derive("qwen4_moe_text", defaults=_INDEXER_SIZES)
)

FAMILIES = QWEN4_EXP_TEXT, QWEN4_EXP, QWEN4_MOE
