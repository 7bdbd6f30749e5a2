"""Qwen's hybrids: a gated delta net in most layers, and gated attention in the others."""

from typing import Any

from unshard.arch import Direct, Experts, Fused, Linear, Module, Naming, Norm, Rule, StackedExperts
from unshard.arch.families.blocks import attention, head_norms, layer_is, prediction
from unshard.arch.families.qwen import QWEN2_MOE, QWEN3
from unshard.arch.families.towers import MROPE

_KEYS, _VALUES = (
    "linear_num_key_heads * linear_key_head_dim",
    "linear_num_value_heads * linear_value_head_dim",
)
_HEADS, _QUERIES, _KV = (
    "linear_num_value_heads",
    "num_attention_heads * head_dim",
    "num_key_value_heads * head_dim",
)
_SIZES = {
    "query": _KEYS,
    "key": _KEYS,
    "value": _VALUES,
    "z": _VALUES,
    "beta": _HEADS,
    "alpha": _HEADS,
}
_NET, _HF = "self_attention.", "linear_attn."


def _module(name: str, *sections: str, groups: str = "1") -> Module:
    return Module(hf=_HF + name, sections=sections, groups=groups)


def _sectioned(name: str, *modules: Module, **fields: Any) -> Rule:
    sections = {s: size for s, size in _SIZES.items() if any(s in m.sections for m in modules)}
    return Fused(
        megatron=_NET + name,
        sections=dict(sections),
        modules=modules,
        groups="stored_groups",
        keyed=True,
        when="linear",
        **fields,
    )


def _vector(name: str, hf: str, size: str, cut: Any = "replicated") -> Rule:
    return Direct(megatron=_NET + name, hf=hf, shape=(size,), cut=cut, when="linear")


_CONVOLUTION = _module("conv1d", "query", "key", "value")
_LAYER = (
    _sectioned("conv1d", _CONVOLUTION, columns=(1, "linear_conv_kernel_dim")),
    *(_vector(name, _HF + name, _HEADS, "column") for name in ("A_log", "dt_bias")),
    Norm(
        megatron=f"{_NET}out_norm",
        hf=f"{_HF}norm",
        width="linear_value_head_dim",
        like_others=False,
        when="linear",
    ),
    Linear(
        megatron=f"{_NET}out_proj",
        hf=f"{_HF}out_proj",
        shape=("hidden_size", _VALUES),
        cut="row",
        when="linear",
    ),
    Fused(
        megatron="self_attention.linear_qkv",
        sections={"q": _QUERIES, "output_gate": _QUERIES, "k": _KV, "v": _KV},
        groups="num_key_value_heads",
        modules=(
            Module(
                hf="self_attn.q_proj", sections=("q", "output_gate"), groups="num_attention_heads"
            ),
            *(Module(hf=f"self_attn.{part}_proj", sections=(part,)) for part in "kv"),
        ),
        rotary={"q": "head_dim", "k": "head_dim"},
        bias="qkv_bias",
        when="not linear",
    ),
    attention("self_attn", "not linear")[1],
    *head_norms(when="not linear"),
)


def _namings(modules: tuple[Module, ...], swapped_prediction: bool) -> tuple[Naming, ...]:
    # ms-swift groups the net's rows by key head, and keeps HF's order of queries and gates.
    swift = (
        attention("self_attn", "not linear", query_dim="2 * head_dim")[0],
        _vector("out_norm.weight", f"{_HF}norm.weight", "linear_value_head_dim"),
    )
    by_key_head: dict[str, Any] = {
        "producers": ("swift",),
        "values": {"stored_groups": "linear_num_key_heads"},
    }
    wide, narrow = (
        [m for m in modules if ("beta" in m.sections or "alpha" in m.sections) == last]
        for last in (False, True)
    )
    apart = _sectioned("in_proj_qkvz", *wide), _sectioned("in_proj_ba", *narrow)
    return (
        Naming(**by_key_head, layer=swift, without=(f"{_NET}out_norm",)),
        Naming(
            **by_key_head, layer=(*swift, *apart), without=(f"{_NET}out_norm", f"{_NET}in_proj")
        ),
        Naming(
            producers=("slime",),
            values={"swapped_prediction": swapped_prediction},
            layer=_as_in_hf(modules),
            without=tuple(
                _NET + name
                for name in ("in_proj", "conv1d", "A_log", "dt_bias", "out_norm", "out_proj")
            ),
        ),
    )


def _as_in_hf(modules: tuple[Module, ...]) -> tuple[Rule, ...]:
    """slime runs HF's own module on every rank."""
    shapes: dict[str, tuple[Any, ...]] = {
        m.hf: (" + ".join(map(_SIZES.__getitem__, m.sections)), "hidden_size")
        for m in (*modules, _CONVOLUTION)
    }
    shapes[_CONVOLUTION.hf] = shapes[_CONVOLUTION.hf][0], 1, "linear_conv_kernel_dim"
    shapes |= {
        f"{_HF}out_proj": ("hidden_size", _VALUES),
        f"{_HF}norm": ("linear_value_head_dim",),
        "input_layernorm": ("hidden_size",),
    }
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {_HF + name: (_HEADS,) for name in ("A_log", "dt_bias")}
    return (
        Norm(megatron="input_layernorm", hf="input_layernorm", when="not linear"),
        *(
            Direct(megatron=_NET + name, hf=name, shape=shape, cut="replicated", when="linear")
            for name, shape in tensors.items()
        ),
    )


def _hybrid(
    modules: tuple[Module, ...],
    *layer: Rule,
    swapped_prediction: bool = False,
    **more: dict[str, Any],
) -> dict[str, Any]:
    """What these families change in a plain Qwen. `modules` are HF's inputs of the delta net."""
    tables: dict[str, dict[str, Any]] = {
        "defaults": {
            "head_dim": 256,
            "attention_bias": False,
            "partial_rotary_factor": 0.25,
            "layer_types": None,
            "full_attention_interval": 4,
            "rope_parameters": None,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        },
        "values": {
            "linear": (
                "layer < num_hidden_layers and "
                f"({layer_is('linear_attention', '(layer + 1) % full_attention_interval')})"
            ),
            "qk_norm": True,
            "qkv_bias": "attention_bias",
            "o_bias": "attention_bias",
            "rotary_share": "partial_rotary_factor",
            "window": "None",
            "stored_groups": 0,
            "swapped_prediction": False,
        },
        "settings": {
            name: name
            for name in (
                "linear_conv_kernel_dim",
                "linear_key_head_dim",
                "linear_value_head_dim",
                "linear_num_key_heads",
                "linear_num_value_heads",
            )
        },
        "expects": {
            "attention_output_gate": True,
            "experimental_attention_variant": "'gated_delta_net'",
            **MROPE,
        },
        "from_run": {
            "partial_rotary_factor": "rotary_percent",
            "layer_types": (
                "['full_attention' if layer in softmax_attention_layers else 'linear_attention' "
                "for layer in range(num_layers)]"
            ),
        },
    }
    namings = _namings(modules, swapped_prediction)
    return {name: table | more.get(name, {}) for name, table in tables.items()} | {
        "layer": (_sectioned("in_proj", *modules), *_LAYER, *layer),
        "zero_centered": True,
        "stacked": False,
        "mtp": prediction(
            "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "swapped_prediction"
        ),
        "mtp_prefix": "mtp",
        "mtp_layer_prefix": "mtp.layers.{depth}",
        "namings": namings,
    }


_BY_KEY_HEAD = "linear_num_key_heads"
_GROUPED = (
    _module("in_proj_qkvz", "query", "key", "value", "z", groups=_BY_KEY_HEAD),
    _module("in_proj_ba", "beta", "alpha", groups=_BY_KEY_HEAD),
)
_APART = (
    _module("in_proj_qkv", "query", "key", "value"),
    *(_module(f"in_proj_{section[0]}", section) for section in ("z", "beta", "alpha")),
)

QWEN3_NEXT = QWEN2_MOE.derive(
    "qwen3_next",
    classes="Qwen3Next",
    without=("qkv_bias",),
    **_hybrid(
        _GROUPED,
        swapped_prediction=True,
        defaults={
            "num_key_value_heads": 2,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "norm_topk_prob": True,
        },
    ),
)

QWEN3_5_TEXT = QWEN3.derive(
    "qwen3_5_text",
    classes="Qwen3_5Text",
    class_names={"lm": "Qwen3_5ForCausalLM"},
    mtp_count="mtp_num_hidden_layers",
    **_hybrid(_APART, defaults={"num_key_value_heads": 4}),
)

_STACK = "mlp.experts.gate_up_proj"
QWEN3_5_MOE_TEXT = QWEN2_MOE.derive(
    "qwen3_5_moe_text",
    classes="Qwen3_5MoeText",
    class_names={"lm": "Qwen3_5MoeForCausalLM"},
    without=("qkv_bias", "norm_topk_prob", "mlp_only_layers", "intermediate_size"),
    mtp_count="mtp_num_hidden_layers",
    **_hybrid(
        _APART,
        StackedExperts(
            megatron="mlp.experts",
            gate=_STACK,
            up=_STACK,
            down="mlp.experts.down_proj",
            width="moe_intermediate_size",
            when="layer < num_hidden_layers",
        ),
        Experts(
            megatron="mlp.experts",
            hf="mlp.experts",
            width="moe_intermediate_size",
            when="layer >= num_hidden_layers",
        ),
        defaults={"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
        values={"norm_topk_prob": True, "dense": False},
    ),
)

FAMILIES = QWEN3_NEXT, QWEN3_5_TEXT, QWEN3_5_MOE_TEXT
