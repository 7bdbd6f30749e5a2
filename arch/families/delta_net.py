"""Rules for Qwen's gated delta net. They apply in the layers where the value `linear` is true."""

from typing import Any

from unshard.arch import Direct, Fused, Linear, Module, Norm, Rule
from unshard.arch.families.blocks import replicated

INPUT, NORM = "self_attention.in_proj", "self_attention.out_norm"
_HEADS, _HEAD = "linear_num_value_heads", "linear_value_head_dim"
_KEYS, _VALUES = "linear_num_key_heads * linear_key_head_dim", f"{_HEADS} * {_HEAD}"
_ROWS = {
    "query": _KEYS,
    "key": _KEYS,
    "value": _VALUES,
    "z": _VALUES,
    "beta": _HEADS,
    "alpha": _HEADS,
}
_KERNEL = "1", "linear_conv_kernel_dim"


def _module(name: str, *sections: str, groups: str = "1") -> Module:
    return Module(hf=f"linear_attn.{name}", sections=sections, groups=groups)


_CONVOLUTION = _module("conv1d", "query", "key", "value")
BY_KEY_HEAD = (
    _module("in_proj_qkvz", "query", "key", "value", "z", groups="linear_num_key_heads"),
    _module("in_proj_ba", "beta", "alpha", groups="linear_num_key_heads"),
)
"""Qwen3-Next's input projections, whose rows are grouped by key head."""
APART = (
    _module("in_proj_qkv", "query", "key", "value"),
    *(_module(f"in_proj_{section[0]}", section) for section in ("z", "beta", "alpha")),
)
"""Qwen3.5's input projections, whose rows are not grouped."""
PLAIN_NORM = replicated(f"{NORM}.weight", _HEAD, hf="linear_attn.norm.weight", when="linear")
"""The output norm of a producer that stores it as HF does, even in a zero-centred run."""


def _sectioned(megatron: str, *modules: Module, **fields: Any) -> Rule:
    """Return the rule of a Megatron module that holds the sections of these HF modules."""
    held = {section for module in modules for section in module.sections}
    return Fused(
        megatron=megatron,
        sections={section: rows for section, rows in _ROWS.items() if section in held},
        modules=modules,
        groups="stored_groups",
        keyed=True,
        when="linear",
        **fields,
    )


def built(inputs: tuple[Module, ...]) -> tuple[Rule, ...]:
    """Return the rules of the net as megatron-core builds it. `inputs` are HF's input
    projections."""
    return (
        _sectioned(INPUT, *inputs),
        _sectioned("self_attention.conv1d", _CONVOLUTION, columns=_KERNEL),
        *(
            Direct(
                megatron=f"self_attention.{name}",
                hf=f"linear_attn.{name}",
                shape=(_HEADS,),
                cut="column",
                when="linear",
            )
            for name in ("A_log", "dt_bias")
        ),
        Norm(megatron=NORM, hf="linear_attn.norm", width=_HEAD, like_others=False, when="linear"),
        Linear(
            megatron="self_attention.out_proj",
            hf="linear_attn.out_proj",
            shape=("hidden_size", _VALUES),
            cut="row",
            when="linear",
        ),
    )


def in_two(inputs: tuple[Module, ...]) -> tuple[Rule, ...]:
    """Return the rules of an input projection that is split in two: wide, and one row a head."""
    narrow = [module for module in inputs if _ROWS[module.sections[0]] == _HEADS]
    wide = [module for module in inputs if module not in narrow]
    return _sectioned(f"{INPUT}_qkvz", *wide), _sectioned(f"{INPUT}_ba", *narrow)


def as_in_hf(inputs: tuple[Module, ...], megatron: str) -> tuple[Rule, ...]:
    """Return the rules of HF's own module, which each TP rank holds whole under `megatron`."""

    def rows(module: Module) -> str:
        return " + ".join(_ROWS[section] for section in module.sections)

    shapes: dict[str, tuple[str, ...]] = {
        **{f"{module.hf}.weight": (rows(module), "hidden_size") for module in inputs},
        "linear_attn.conv1d.weight": (rows(_CONVOLUTION), *_KERNEL),
        "linear_attn.out_proj.weight": ("hidden_size", _VALUES),
        "linear_attn.norm.weight": (_HEAD,),
        "linear_attn.A_log": (_HEADS,),
        "linear_attn.dt_bias": (_HEADS,),
    }
    return tuple(
        replicated(hf.replace("linear_attn", megatron), *shape, hf=hf, when="linear")
        for hf, shape in shapes.items()
    )
