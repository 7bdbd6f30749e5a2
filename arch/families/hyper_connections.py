"""Manifold-constrained hyper-connections, which mix `hc_mult` residual streams around a module."""

from typing import Any

from unshard.arch import Joined, Rule, Unused
from unshard.arch.families.blocks import exact

_MODULES = {"self_attention_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn"}
_MIXES, _STREAMS = "(2 + hc_mult) * hc_mult", "hc_mult * hidden_size"
_SCALES = "alpha_pre", "alpha_post", "alpha_res"

IN_TWO_LAYERS: dict[str, Any] = {
    "attention": ("self_attention_hyper_connection",),
    "mlp": ("mlp_hyper_connection",),
    "renames": {
        **dict.fromkeys(_MODULES, "hyper_connection"),
        **{
            module: f"inner_layer.{module}"
            for module in ("input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp")
        },
    },
}
"""Arguments of `hybrid_naming`: there, a hyper-connection wraps each of a block's two layers."""
DEFAULTS = {"hc_mult": 4, "hc_sinkhorn_iters": 20}
EXPECTS = {
    "enable_mhc_connections": True,
    "mhc_num_residual_streams": "hc_mult",
    "mhc_sinkhorn_iterations": "hc_sinkhorn_iters",
}


def around_modules(when: str = "True") -> tuple[Rule, ...]:
    """Return the rules of the hyper-connections around a layer's attention and its MLP."""
    rules: list[Rule] = []
    for megatron, hf in _MODULES.items():
        first, *others = (f"{megatron}.{scale}" for scale in _SCALES)
        rules += (
            exact(f"{megatron}.mapping_proj.weight", f"{hf}_fn", _MIXES, _STREAMS, when=when),
            exact(f"{megatron}.bias", f"{hf}_base", _MIXES, when=when),
            Joined(
                megatron=first,
                followed_by=tuple(others),
                hf=f"{hf}_scale",
                shape=(1,),
                keep_dtype=True,
                when=when,
            ),
        )
    return tuple(rules)


def only_in_megatron(when: str) -> tuple[Rule, ...]:
    """Return the rules of hyper-connections that Megatron builds and Hugging Face lacks."""
    rules: list[Rule] = []
    for megatron in _MODULES:
        rules += (
            Unused(megatron=f"{megatron}.mapping_proj.weight", shape=(_MIXES, _STREAMS), when=when),
            Unused(megatron=f"{megatron}.bias", shape=(_MIXES,), when=when),
            # Megatron starts its scales at this value.
            *(
                Unused(megatron=f"{megatron}.{scale}", shape=(1,), filler=0.01, when=when)
                for scale in _SCALES
            ),
        )
    return tuple(rules)


def head(megatron: str = "") -> tuple[Rule, ...]:
    """Return the rules of the mixer that turns the streams into one, under a Megatron prefix."""
    return (
        exact(f"{megatron}hc_head_fn", "hc_head_fn", "hc_mult", _STREAMS),
        exact(f"{megatron}hc_head_base", "hc_head_base", "hc_mult"),
        exact(f"{megatron}hc_head_scale", "hc_head_scale", 1),
    )
