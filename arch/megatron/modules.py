"""Megatron's own modules: how TP cuts them, and the several names that one tensor can have.

Specs use one canonical name for each tensor. It is the name in Megatron's local layer spec, with an
expert written as `mlp.experts.<number>`. `canonical` turns every other name into that one.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from unshard.arch.language.links import COLUMN, REPLICATED, ROW, Cut, Link, Shape

DECODER, MTP, MTP_LAYER = "decoder.layers", "mtp.layers", "transformer_layer"
HYBRID_MTP_LAYER = "mtp_model_layer"
"""What a `HybridModel` calls `MTP_LAYER`."""
MTP_SUBLAYERS = f"{MTP}.0.{MTP_LAYER}.layers"
"""The stack within a hybrid model's first MTP layer."""
PRE_CORE_ROOT = "language_model"
"""Before megatron-core, a model was saved as nested dicts under this key."""

_COLUMN_PARALLEL = (
    *("word_embeddings", "output_layer", "linear_qkv", "linear_fc1", "eh_proj"),
    *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
    *("linear_q_down_proj", "linear_kv_down_proj"),
)
_ROW_PARALLEL = "linear_proj", "linear_fc2"
_SECTIONED = re.compile(r"(.+\.)?(in_proj|conv1d)[._](weight|bias)")

_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.in_proj": "input_layernorm",
    "self_attention.linear_qkv_down_proj": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "mixer.in_proj": "norm",
}
"""The linear layers in which TransformerEngine keeps the preceding norm, each with that norm."""

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(module\.|_orig_mod\.|base_model\.model\.)+", ""),
        (r"\.(to_wrap|base_layer)\.", "."),
        (rf"\.{HYBRID_MTP_LAYER}\.", f".{MTP_LAYER}."),
        (r"\.conv1d_(weight|bias)$", r".conv1d.\1"),
        *((rf"\b{re.escape(at)}\.layer_norm_", f"{norm}.") for at, norm in _FUSED_NORMS.items()),
        (r"\bexperts\.(?:local_experts|experts)\.(\d+)\.", r"experts.\1."),
        (r"\bexperts\.(linear_fc[12]\.(?:.+\.)?(?:weight|bias))(\d+)(_[wv])?$", r"experts.\2.\1\3"),
    )
]
_EXPERTS = r"(.*mlp\.(?:\w+_layer\.)?experts)"
"""The module of routed experts. A layer with several pools has each in a module of its own."""
EXPERT = re.compile(_EXPERTS + r"\.(\d{1,6})\.(.+)", re.DOTALL)
GROUPED_EXPERTS = re.compile(_EXPERTS + r"(?:\.experts)?\.(linear_fc[12]\..+)", re.DOTALL)
GROUPED_EXPERT_KEY = "{module}.experts.{tensor}"
"""The key under which `torch_dist` stacks one tensor of all experts."""
LEGACY_EXPERTS = re.compile(r"(.*mlp\.experts)\.weight([12])", re.DOTALL)
"""GroupedMLP's two matrices, which are really `[experts, in, out]`."""
LEGACY_EXPERT = "{module}.{expert}.linear_fc{which}.weight"
HEAD_MODULES = "output_layer", "lm_head"
ROUTER = ".router.weight"
MARKER_NAME = re.compile(r"(^|\.)decoder\.layers\..*\.linear_(qkv|proj|fc[12])\.")
"""Only a Megatron model has a tensor with such a name."""
JOINED_MODULES = {
    "linear_qkv_down_proj": {
        "linear_q_down_proj": ("q_lora_rank",),
        "linear_kv_down_proj": ("kv_lora_rank", "qk_pos_emb_head_dim"),
    }
}
"""Modules that a running model may join into one, each with the settings that sum to its rows."""
_STATE_WITHOUT_WEIGHTS = [
    (re.compile(pattern), other)
    for pattern, other in (
        (r"\.linear_proj$", ".core_attention"),
        (r"\.indexer\.index_qk_proj$", ".core_attention.core_attention"),
        (r"\.indexer\.index_qk_proj$", ".core_attention.dense_core_attention"),
        (r"\bembedding\.word_embeddings$", "output_layer"),
    )
]
"""Modules that may have an `_extra_state` and no weights, each after a module that implies it."""
KEY_NORM = "k_layernorm"
DECAY = "A_log"
"""Linear attention has this parameter, and softmax attention does not."""
LAYER_LETTERS = {"mixer.": "M", "self_attention.": "*", "mlp.router.": "E", "mlp.": "-"}
"""A layer's letter in `hybrid_layer_pattern` is that of the first of these modules that it has."""
_BUILT_BY_SCRIPTS = """
    word_embeddings position_embeddings output_layer final_layernorm final_norm input_layernorm
    pre_mlp_layernorm linear_qkv linear_proj q_layernorm k_layernorm core_attention linear_q_proj
    linear_q_down_proj linear_q_up_proj linear_kv_down_proj linear_kv_up_proj kv_layernorm
    linear_wq_b linear_wk k_norm linear_weights_proj linear_fc1 linear_fc2 router shared_experts
    fc1_latent_proj fc2_latent_proj self_attention mixer in_proj conv1d norm out_norm out_proj
    enorm hnorm eh_proj
"""
BUILT_BY_SCRIPTS = frozenset(_BUILT_BY_SCRIPTS.split())
"""The modules that Megatron-LM's own scripts build. Their loader silently skips any other."""


def cut_of(link: Link, shapes: Mapping[str, Shape]) -> Cut | None:
    """Return how TP cuts a tensor of one of Megatron's own modules, or `None` for any other module.

    `shapes` has the shapes of the other tensors in the same layer.
    """
    path, _, parameter = link.megatron.rpartition(".")
    module, rows = path.rpartition(".")[2], link.megatron_shape[0]
    # An MLP has a gate if its first matrix makes twice what its second takes.
    second = shapes.get(f"{path[:-1]}2.weight", ()) if module == "linear_fc1" else ()
    if link.part in ("gate", "up") or second[1:] == (rows / 2,):
        return Cut.gated(rows // 2)
    if module in _COLUMN_PARALLEL or parameter == "softmax_offset":
        return COLUMN
    if module in _ROW_PARALLEL:
        return ROW if parameter == "weight" else REPLICATED
    return REPLICATED if module == "router" or parameter == "gate_weight" else None


def is_sectioned(name: str) -> bool:
    """Return whether TP cuts a tensor of this name section by section, which no shape shows."""
    return _SECTIONED.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """Return the name that specs use for a tensor, whatever layer spec and wrappers built it.

    >>> canonical("module.decoder.layers.0.mlp.linear_fc1.layer_norm_weight")
    'decoder.layers.0.pre_mlp_layernorm.weight'
    """
    for pattern, replacement in _REWRITES:
        name = pattern.sub(replacement, name)
    return name


def is_bookkeeping(name: str) -> bool:
    """Return whether a name is of the trainer's state or of a computed buffer, not of a weight."""
    last = name.partition("/")[0].rpartition(".")[2]
    return last.rstrip("0123456789") in ("_extra_state", "inv_freq", "local_tokens_per_expert")


def dist_keys(prefix: str, name: str, present: Container[str]) -> Iterator[str]:
    """Yield the `torch_dist` keys for the tensor `name` of the layer `prefix`.

    `present` has the whole names of all the model's tensors. Layer specs disagree on whether some
    norms are inside the next linear layer, so such a norm gets both keys.
    """
    fused = False
    for linear, norm in _FUSED_NORMS.items():
        if found := re.fullmatch(rf"(|.+\.){re.escape(norm)}\.(weight|bias)", name):
            inner = prefix + found[1]
            there = f"{inner}{linear}.weight" in present
            # The local spec renames this norm on saving, even in a layer with no such linear.
            if there or linear == "mlp.linear_fc1":
                yield f"{found[1]}{linear}.layer_norm_{found[2]}"
            fused |= there and f"{inner}self_attention.linear_qkv.weight" in present
    if not fused:
        yield name


def modules_with_state(key: str) -> tuple[str, ...]:
    """Return the modules around a tensor for which Megatron's loader may want an `_extra_state`."""
    module = key.rpartition(".")[0]
    return module, *(pattern.sub(other, module) for pattern, other in _STATE_WITHOUT_WEIGHTS)


def first_expert(name: str) -> str:
    """Return the name of the same tensor in expert 0. Any other name is returned unchanged."""
    expert = EXPERT.fullmatch(name)
    return f"{expert[1]}.0.{expert[3]}" if expert else name


def without_expert(name: str) -> str:
    """Return an expert's tensor's name without the number, whether experts are grouped or apart."""
    if expert := EXPERT.fullmatch(name):
        return f"{expert[1]}.{expert[3]}"
    return name.replace(".experts.experts.", ".experts.")


def sizes_in(links: Iterable[Link], layers: int, stacked: bool) -> dict[str, Any]:
    """Return the settings of a mixture of experts that show in its links; none for a dense model.

    `layers` is the number of HF's layers. `stacked` says that one key holds all the layers.
    """
    layered = [(link, link.layer) for link in links if link.layer]
    sparse_layers = {layer for link, layer in layered if link.expert is not None}
    stacks = {layer.stack for layer in sparse_layers if layer.stack.endswith(DECODER)}
    decoder = [(link, layer) for link, layer in layered if layer.stack in stacks]
    shapes = {link.megatron.partition(".mlp.")[2]: link.megatron_shape for link, _ in decoder}
    if "experts.0.linear_fc2.weight" not in shapes:
        return {}
    per_block = (1 + max(layer.number for _, layer in decoder)) // layers
    sparse_blocks = {layer.number // per_block for layer in sparse_layers if layer.stack in stacks}
    # A list is also what makes Megatron look for a key for each layer.
    sparse = [int(block in sparse_blocks) for block in range(layers)]
    return {
        "moe_layer_freq": 1 if stacked else sparse,
        "moe_ffn_hidden_size": shapes["experts.0.linear_fc2.weight"][1],
        "moe_shared_expert_intermediate_size": shapes.get(
            "shared_experts.linear_fc2.weight", (0, None)
        )[1],
        "moe_shared_expert_gate": "shared_experts.gate_weight" in shapes,
        "moe_router_enable_expert_bias": "router.expert_bias" in shapes,
    }
