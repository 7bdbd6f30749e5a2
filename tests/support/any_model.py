"""A tiny model of any of transformers' generating classes."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "text_vocab_size"), 96),
    "unpadded_vocab_size": 96,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "emb_dim"), 48),
    **dict.fromkeys(("out_hidden_size", "projection_dim", "word_embed_proj_dim"), 48),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "n_inner", "ffn_hidden_size"), 40),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp"), 40),
    **dict.fromkeys(("dense_intermediate_size", "shared_intermediate_size"), 40),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size"), 20),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 28),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 6),
    **dict.fromkeys(("moe_num_experts", "zero_expert_num", "mamba_n_heads", "mamba_num_heads"), 6),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "first_k_dense_replace"), 1),
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "global_head_dim"), 12),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "qk_rope_head_dim"), 12),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank", "mamba_d_head"), 16),
    **dict.fromkeys(("mamba_head_dim", "ssm_state_size", "mamba_d_state", "index_head_dim"), 16),
    **dict.fromkeys(("hidden_size_per_layer_input", "index_n_heads"), 8),
    "mamba_d_ssm": 96,
    "max_position_embeddings": 128,
    "num_kv_shared_layers": 0,
}
_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"),
    *("encoder_layers", "decoder_layers", "num_decoder_layers"),
)
_NEEDED = "head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok"
"""Some configs have no default for these, and their models need one."""
_UNDECLARED = {
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 28},
    "": {"spatial_merge_size": 2},  # Qwen3-Omni's talker has no model_type.
}
"""Fields that a model reads and that only its published config has, by `model_type`."""
_LAYERS = 4
_MOST_PARAMETERS = 30_000_000


def generating_classes():
    return _classes_for("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")


def trained_classes():
    """The generating classes, and those of the other tasks that people commonly train for."""
    others = _classes_for(
        *("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "IMAGE_CLASSIFICATION"),
        *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"),
    )
    return sorted({*generating_classes(), *others}, key=lambda kind: kind.__name__)


def _classes_for(*tasks):
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    values = (value for mapping in mappings for value in mapping.values())
    names = {name for value in values for name in ([value] if isinstance(value, str) else value)}
    for name in sorted(names):
        with contextlib.suppress(Exception):  # Some need a library that is not installed.
            kind = getattr(transformers, name)
            if issubclass(kind, transformers.PreTrainedModel):
                yield kind


def _shrunk(fields):
    depths = {fields[name] for name in _DEPTHS if type(fields.get(name)) is int}
    small = dict(_UNDECLARED.get(fields.get("model_type"), {}))
    for name, value in fields.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value)
        elif value is None and name in _NEEDED:
            value = _SIZES[name]
        elif type(value) is int and name in _DEPTHS:
            value = min(value, _LAYERS)
        elif type(value) is int and value and name in _SIZES:
            value = _SIZES[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = min(value, 3)
        elif isinstance(value, list) and len(value) in depths and len(value) > _LAYERS:
            # The first layers and the last, which keeps most kinds of layer.
            value = [*value[: _LAYERS - 1], value[-1]]
        small[name] = value
    return small


def tiny_config(kind):
    """`None` if the class rejects it."""
    with contextlib.suppress(Exception):
        fields = _shrunk(kind.config_class().to_dict())
        return kind.config_class.from_dict(fields | {"architectures": [kind.__name__]})
    return None


def tiny_model(kind):
    """With distinct random values everywhere; `None` if it does not build at a tiny size."""
    try:
        with torch.device("meta"):
            model = kind(tiny_config(kind))
    except Exception:
        return None
    if sum(tensor.numel() for tensor in model.state_dict().values()) > _MOST_PARAMETERS:
        return None
    model.to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(generator=generator) if tensor.is_floating_point() else tensor.zero_()
    return model
