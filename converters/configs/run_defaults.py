"""Fill in what Megatron works out from a run's settings, and give each idea one form.

Megatron has several ways to say most things. For example, the dense layers may be given by a
frequency, a list or a pattern of letters. Specs see only the form that `normalised` returns.
"""

import re
from collections.abc import Mapping
from math import log
from typing import Any, NamedTuple

from unshard.arch.megatron.settings import (
    BY_WAVELENGTH,
    GLU_INTERLEAVING,
    INTERLEAVED_IN_TRAINING,
    LINEAR_ATTENTION_LETTERS,
    PER_LAYER_LISTS,
    SWITCHES_OFF,
    TWO_LAYER_BLOCKS,
    by_wavelength,
)

Settings = dict[str, Any]
Real = int | float
UNSCALED = {"rope_type": "default"}
_YARN_FIELDS = {
    "original_max_position_embeddings": "original_max_position_embeddings",
    "correction_range_round_to_int": "truncate",
    **{name: name for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}
_MOST_LAYERS = 4096


class Doubtful(NamedTuple):
    """The value of a setting that the run recorded, but that may never have reached the model."""

    values: tuple[Any, ...]
    """The values that the model may have had, the likeliest first."""
    why: str
    or_any: bool = False
    """The model may also have had any other value."""


def as_list(value: Any) -> list[Any]:
    """Return a setting's value if that is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def normalised(recorded: Settings) -> Settings:
    """Return a run's settings, which have megatron-core's names, in the form that specs use."""
    run = dict(recorded)
    _fill_in_defaults(run)
    _describe_computation(run)
    _list_layers(run)
    _describe_positions(run)
    return run


def in_blocks(settings: Mapping[str, Any]) -> Settings:
    """Return the settings of a run with two layers in each block, counted as HF's layers.

    This is for settings that lack the `hybrid_layer_pattern`, so `normalised` could not do it.
    """
    run = dict(settings)
    _halve_layer_lists(run, run["num_layers"] // 2)
    run["moe_layer_freq"] = as_list(run.get("moe_layer_freq"))[1::2]
    _number_marked_layers(run)
    return run


def _fill_in_defaults(run: Settings) -> None:
    """Replace each `None` that Megatron would replace. An absent setting stays unknown."""
    defaults = {**SWITCHES_OFF, "num_moe_experts": 0}
    heads, hidden = run.get("num_attention_heads"), run.get("hidden_size")
    if type(heads) is int and type(hidden) is int and heads > 0:
        defaults |= {"kv_channels": hidden // heads, "num_query_groups": heads}
    if run.get("moe_router_group_topk", 1) is None:
        run["moe_router_num_groups"] = None  # Megatron then ignores the groups.
    for name, default in defaults.items():
        if name in run and run[name] is None:
            run[name] = default
    if run.get("moe_ffn_hidden_size") is None and "ffn_hidden_size" in run:
        run["moe_ffn_hidden_size"] = run["ffn_hidden_size"]


def _describe_computation(run: Settings) -> None:
    """Correct the settings that another setting overrides."""
    if run.get("experimental_attention_variant") == "gdn":  # Its name from megatron-core 0.21.
        run["experimental_attention_variant"] = "gated_delta_net"
    if run.get("add_bias_linear"):
        run["add_qkv_bias"] = True
    if run.get("activation") == "gelu" and run.get("bias_activation_fusion"):
        why = "The run used Megatron's fused GELU, which is the tanh form, so the config has that."
        run["activation"] = Doubtful(("fast_gelu", "gelu"), why)
    if interleaving := {name: run[name] for name in GLU_INTERLEAVING if run.get(name)}:
        run[INTERLEAVED_IN_TRAINING] = interleaving
    balancing = run.get("moe_router_load_balancing_type")
    if "sinkhorn" in (balancing, *as_list(balancing)):
        run["moe_router_pre_softmax"] = True  # A sinkhorn router never renormalises the top k.
        if run.get("moe_router_topk") == 1:
            run["moe_router_score_function"] = "sigmoid"
    # transformers' latent norms have 1e-6 in any model.
    if run.get("attention_latent_norm_epsilon") in (1e-6, run.get("layernorm_epsilon")):
        run.pop("attention_latent_norm_epsilon", None)


def _list_layers(run: Settings) -> None:
    """Turn Megatron's frequencies and patterns into lists of HF's layer numbers."""
    blocks = _read_pattern(run)
    count = 2 * len(blocks) or run.get("num_layers")
    _expand_frequencies(run, min(count, _MOST_LAYERS) if type(count) is int else 0)
    if blocks:
        _merge_layers_into_blocks(run, blocks)
    if isinstance(window := run.get("window_size"), list):
        # Megatron counts the tokens before the current one; HF counts the current one too.
        before = window[0] if window else None
        run["window_size"] = before + 1 if type(before) is int and before >= 0 else None
    _number_marked_layers(run)


def _number_marked_layers(run: Settings) -> None:
    def unmarked(name: str) -> list[int]:
        return [layer for layer, marked in enumerate(as_list(run[name])) if not marked]

    if run.get("window_size") and "window_attn_skip_freq" in run:
        run["full_attention_layers"] = unmarked("window_attn_skip_freq")
    if isinstance(run.get("linear_attention_freq"), list):
        run["softmax_attention_layers"] = unmarked("linear_attention_freq")
    if isinstance(run["moe_layer_freq"], list):
        run["dense_layers"] = unmarked("moe_layer_freq")


def _read_pattern(run: Settings) -> list[str]:
    """Split a `HybridModel`'s pattern, such as `GE|*E/*E`, into the decoder's and the MTP layer's.

    If the decoder's layers pair up as attention and MLP, return the pairs: `["GE", "*E"]`.
    """
    pattern = run.get("hybrid_layer_pattern")
    if not isinstance(pattern, str):
        return []
    decoder, *predictions = pattern.replace("|", "").split("/")
    run["layer_pattern"], run["mtp_pattern"] = decoder, next(iter(predictions), None) or None
    return re.findall("..", decoder) if TWO_LAYER_BLOCKS.fullmatch(decoder) else []


def _expand_frequencies(run: Settings, count: int) -> None:
    """Turn each setting that says "every nth layer" into a list with a mark for each layer."""
    run.setdefault("moe_layer_freq", 1)
    for name in (
        "moe_layer_freq",
        "no_rope_freq",
        "window_attn_skip_freq",
        "linear_attention_freq",
    ):
        step = run.get(name)
        if not count or type(step) is not int or step <= 0:
            continue
        if name == "moe_layer_freq":
            run[name] = [int(layer % step == 0) for layer in range(count)]
        elif name == "no_rope_freq":
            run[name] = [int((layer + 1) % step == 0) for layer in range(count)]
        else:
            run[name] = [int((layer + 1) % step != 0) for layer in range(count)]


def _merge_layers_into_blocks(run: Settings, blocks: list[str]) -> None:
    """Count a block's attention layer and MLP layer as one layer, as HF does."""
    _halve_layer_lists(run, len(blocks))
    run["moe_layer_freq"] = [int(block.endswith("E")) for block in blocks]
    linear = [int(block[0] in LINEAR_ATTENTION_LETTERS) for block in blocks]
    if any(linear) or run.get("linear_attention_freq"):
        run["linear_attention_freq"] = linear


def _halve_layer_lists(run: Settings, block_count: int) -> None:
    run["num_layers"] = block_count
    for name in PER_LAYER_LISTS:
        # A model that is built from a provider may record one entry for each block already.
        if len(as_list(run.get(name))) >= 2 * block_count:
            run[name] = run[name][::2]


def _describe_positions(run: Settings) -> None:
    """Put the rotary settings in HF's terms."""
    scaling, kind = _rope_scaling(run), run.get("position_embedding_type")
    run.pop("rope_scaling", None)
    if scaling:
        run["rope_scaling"] = scaling
    interpolation = run.get("seq_len_interpolation_factor")
    if interpolation and scaling and scaling["rope_type"] == BY_WAVELENGTH:
        # Megatron applies both, and transformers has no RoPE that does.
        run["further_rope_interpolation"] = interpolation
    if kind != "mrope":
        run.pop("mrope_section", None)
    if kind in ("yarn", "mrope"):
        run["position_embedding_type"] = "rope"
    if run.get("partial_rotary_factor"):
        # ms-swift leaves rotary_percent at 1, and builds its rotary table from HF's field.
        run["rotary_percent"] = run["partial_rotary_factor"]
    factor, share = run.get("rotary_scaling_factor"), run.get("mscale_all_dim")
    plain_latent = run.get("multi_latent_attention") and run.get("rope_type") == "rope"
    if plain_latent and isinstance(factor, Real) and isinstance(share, Real) and factor > 1:
        # Latent attention applies YaRN's factor to its scores even without YaRN.
        run["softmax_scale_factor"] = (0.1 * share * log(factor) + 1) ** 2


def _rope_scaling(run: Settings) -> Settings | None:
    """Return the run's RoPE scaling in HF's form, or `None` if the run does not record it."""
    latent = run.get("multi_latent_attention")
    if run.get("position_embedding_type") == "yarn" or (latent and run.get("rope_type") == "yarn"):
        return _yarn(run, prefix="" if latent else "yarn_")
    if latent:
        return UNSCALED if run.get("rope_type") == "rope" else None
    if run.get("rope_scaling") or run.get("scale_factor"):
        return by_wavelength(
            run.get("scale_factor") or run.get("rope_scaling_factor") or 8.0,
            run.get("low_freq_factor", 1.0),
            run.get("high_freq_factor", 4.0),
            run.get("old_context_len", 8192),
        )
    if run.get("seq_len_interpolation_factor") not in (None, 1):
        return {"rope_type": "linear", "factor": run["seq_len_interpolation_factor"]}
    return UNSCALED if "rope_scaling" in run else None


def _yarn(run: Settings, prefix: str) -> Settings | None:
    factor = run.get(f"{prefix}rotary_scaling_factor") or run.get("rotary_scaling_factor")
    if not factor:
        return None
    if factor == 1:
        return UNSCALED
    fields = {hf: run.get(prefix + megatron) for megatron, hf in _YARN_FIELDS.items()}
    stated = {name: value for name, value in fields.items() if value is not None}
    return {"rope_type": "yarn", "factor": factor, **stated}
