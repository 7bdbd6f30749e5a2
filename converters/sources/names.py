"""Megatron's many names for one tensor, brought to one.

The canonical name is that of the local layer spec, with an expert as `mlp.experts.<number>`.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from unshard.arch import UnshardError
from unshard.converters.tensors import LazyTensor

EMBEDDING = "embedding.word_embeddings.weight"
LAYER = re.compile(r"(decoder\.layers|model\.layers|mtp\.layers)\.(\d{1,6})\.(.+)", re.DOTALL)
EXPERT = re.compile(r"(.*\bmlp\.experts)\.(\d{1,6})\.(.+)", re.DOTALL)
_GROUPED = re.compile(r"(.*\bmlp\.experts)(?:\.experts)?\.(linear_fc[12]\..+)", re.DOTALL)

FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
"""TransformerEngine keeps a norm inside the linear layer that follows it."""

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(module\.|_orig_mod\.)+", ""),
        (r"\.to_wrap\.", "."),
        (r"\.mtp_model_layer\.", ".transformer_layer."),
        *((re.escape(fused), local) for fused, local in FUSED_NORMS.items()),
        (r"\bexperts\.(?:local_experts|experts)\.(\d+)\.", r"experts.\1."),
        (r"\bexperts\.(linear_fc[12])\.(weight|bias)(\d+)$", r"experts.\3.\1.\2"),
    )
]


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    for pattern, replacement in _REWRITES:
        name = pattern.sub(replacement, name)
    return name


def is_bookkeeping(name: str) -> bool:
    """State of the trainer that sits among the weights."""
    return "_extra_state" in name or name.endswith((".inv_freq", ".local_tokens_per_expert"))


def is_grouped(name: str) -> bool:
    """Whether one tensor under this name serves several experts."""
    return _GROUPED.fullmatch(name) is not None


def per_expert(name: str, tensor: LazyTensor, count: int) -> Iterator[tuple[str, LazyTensor]]:
    """Splits a tensor that serves `count` experts; any other tensor passes through."""
    grouped = _GROUPED.fullmatch(name)
    if not grouped or not count or not tensor.shape:
        yield name, tensor
        return
    module, rest = grouped.groups()
    shared = ".adapter." in name
    if shared and len(tensor.shape) == (1 if name.endswith("magnitude") else 2):
        parts = [tensor]
    elif 0 < tensor.shape[0] <= 1 << 16:
        parts = tensor.unstack()
    else:
        raise UnshardError(f"{name} claims {tensor.shape[0]} experts. The checkpoint is damaged.")
    if shared and count % len(parts) == 0:
        # One adapter may stand for a run of experts.
        parts = [part for part in parts for _ in range(count // len(parts))]
    for expert, part in enumerate(parts):
        yield f"{module}.{expert}.{rest}", part
