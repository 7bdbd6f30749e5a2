"""Tell the user which flags Megatron-LM needs for a model, or that it cannot build the model."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from unshard.arch import Link
from unshard.arch.errors import listing
from unshard.arch.megatron.modules import BUILT_BY_SCRIPTS, KEY_NORM
from unshard.arch.megatron.settings import ARGUMENT_NAMES, RESTORED

_SWITCHES = """
    apply_layernorm_1p apply_residual_connection_post_layernorm attention_output_gate
    dsa_indexer_rope_interleaved moe_shared_expert_gate multi_latent_attention qk_l2_norm
    qk_layernorm quick_geglu use_rope_scaling
"""
_VALUES = """
    activation_func_clamp_value attn_logit_softcapping dsa_indexer_head_dim dsa_indexer_n_heads
    dsa_indexer_skip_topk_offset dsa_indexer_topk dsa_indexer_topk_freq
    experimental_attention_variant glu_linear_offset kv_lora_rank linear_attention_freq
    linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads linear_num_value_heads
    linear_value_head_dim moe_router_group_topk moe_router_num_groups mscale mscale_all_dim
    no_rope_freq original_max_position_embeddings q_lora_rank qk_head_dim qk_pos_emb_head_dim
    rope_scaling_factor rope_type rotary_scaling_factor rotary_seq_len_interpolation_factor
    v_head_dim window_attn_skip_freq window_size yarn_beta_fast yarn_beta_slow
    yarn_original_max_position_embeddings
"""
FLAGS: dict[str, Any] = {
    **dict.fromkeys((*_SWITCHES.split(), *_VALUES.split())),
    "norm_epsilon": 1e-5,
    "softmax_type": "vanilla",
    "bias_gelu_fusion": True,
    "yarn_correction_range_round_to_int": True,
}
"""The arguments that `--use-checkpoint-args` does not restore, each with its default or `None`.

That option does read `apply_layernorm_1p`, but into a name that recent releases no longer use.
"""
_NO_FLAG_NEEDED = {
    *RESTORED,
    *ARGUMENT_NAMES,
    *("gated_linear_unit", "padded_vocab_size"),
}


def advice(args: Mapping[str, Any], links: Iterable[Link]) -> str | None:
    """Return a note on starting Megatron-LM from a checkpoint with these arguments and tensors."""
    if unknown := dict.fromkeys(_lacking(args, links)):
        return (
            f"Megatron-LM's own scripts cannot build this model: they have no {listing(unknown, 4)}"
            ". Start it from Megatron-Bridge, or from a script that builds it from its config."
        )
    if flags := shlex.join(_flags(args)):
        return (
            f"Megatron-LM's --use-checkpoint-args does not restore these, so give them too: {flags}"
        )
    return None


def _lacking(args: Mapping[str, Any], links: Iterable[Link]) -> Iterator[str]:
    """Yield the features and modules of the model that Megatron-LM's own scripts do not have."""
    for name, value in args.items():
        if name == "activation":
            yield f"gated {value}" if args.get("gated_linear_unit") else str(value)
        elif value and name not in FLAGS and name not in _NO_FLAG_NEEDED:
            yield name
    scores = args.get("moe_router_score_function") or "softmax"
    if args.get("moe_router_enable_expert_bias") and scores == "softmax":
        yield "softmax router with an expert bias"
    for link in links:
        module = link.megatron.rpartition(".")[0].rpartition(".")[2]
        if module not in BUILT_BY_SCRIPTS:
            yield module or link.megatron
        elif module == KEY_NORM and link.megatron_shape != (args.get("kv_channels"),):
            yield "norm across attention heads"


def _flags(args: Mapping[str, Any]) -> Iterator[str]:
    """Yield the words of the command line, for the arguments that differ from their defaults."""
    for name, value in args.items():
        if name not in FLAGS or value == FLAGS[name] or not (value or FLAGS[name]):
            continue
        yield ("--no-" if value is False else "--") + name.replace("_", "-")
        if isinstance(value, tuple):
            yield ",".join(map(str, value))
        elif not isinstance(value, bool):
            yield str(value).replace(" ", "")
