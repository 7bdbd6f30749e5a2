"""Megatron's other model classes, and the signs of which producer built a model."""

from typing import Any, NamedTuple

from unshard.arch.language.fused import Fused, Module
from unshard.arch.language.parts import Naming
from unshard.arch.megatron.modules import HYBRID_MTP_LAYER, MTP_LAYER


class ModelClass(NamedTuple):
    """A model class other than `GPTModel` that can hold any plain transformer."""

    name: str
    marker: str
    """A piece of a tensor's name that only this class has."""
    naming: Naming


def hybrid_naming(
    *producers: str, attention: tuple[str, ...] = (), mlp: tuple[str, ...] = (), **changes: Any
) -> Naming:
    """Return the naming of producers that build each block as two layers of a `HybridModel`.

        HF        layers.0                              layers.1
        Megatron  layers.0 (attention), layers.1 (MLP)  layers.2 (attention), layers.3 (MLP)

    An MTP layer is split in the same way, and the last norm is called `final_norm`.

    Args:
        producers: The producers that build this form.
        attention: Further modules of the block that go in its first layer.
        mlp: Further modules that go in its second layer.
        changes: Other fields of the `Naming`. Its `renames` apply after the split, so a module of
            each layer may get the same name.

    Example:
        namings=(hybrid_naming("bridge", mlp=("post_mlp_layernorm",)),)
    """
    renames = {"decoder.final_layernorm": "decoder.final_norm", **changes.pop("renames", {})}
    return Naming(
        producers=producers,
        sublayers=(
            ("input_layernorm", "self_attention", *attention),
            ("pre_mlp_layernorm", "mlp", *mlp),
        ),
        renames=renames,
        dist_keys={MTP_LAYER: HYBRID_MTP_LAYER, **changes.pop("dist_keys", {})},
        **changes,
    )


HYBRID = ModelClass("hybrid", "decoder.final_norm", hybrid_naming())
"""Megatron-LM's `HybridModel`, which replaces `GPTModel`."""

_KV_ROWS = "num_key_value_heads * head_dim"
VERL_MODULES = ModelClass(
    "verl",
    "model.layers",
    Naming(
        renames={
            "embedding.word_embeddings": "model.embed_tokens",
            "decoder.layers": "model.layers",
            "decoder.final_layernorm": "model.norm",
            "output_layer": "lm_head",
            "self_attention.linear_qkv": "self_attn.qkv_proj",
            "self_attention.linear_proj": "self_attn.o_proj",
            "pre_mlp_layernorm": "post_attention_layernorm",
            "mlp.linear_fc1": "mlp.gate_up_proj",
            "mlp.linear_fc2": "mlp.down_proj",
        },
        layer=(
            Fused(
                megatron="self_attention.linear_qkv",
                sections={"q": "num_attention_heads * head_dim", "k": _KV_ROWS, "v": _KV_ROWS},
                modules=tuple(Module(hf=f"self_attn.{s}_proj", sections=(s,)) for s in "qkv"),
                grain="head_dim",
                bias="qkv_bias",
            ),
        ),
    ),
)
"""The Llama and Qwen2 classes that early releases of verl built from Megatron's linear layers."""
MODEL_CLASSES = HYBRID, VERL_MODULES

DEFAULT_PRODUCER = "bridge"
"""The producer that `to-megatron` writes for, unless the user names another."""
OLDER_RELEASES = ("bridge-0.6",)
"""Releases that build some families differently. For any other family they mean the current one."""
SPELLINGS = {
    "megatron-bridge": "bridge",
    "bridge-0.8": "bridge",
    "nemo": "bridge",
    "lm": "megatron-lm",
    "megatron": "megatron-lm",
    "mcore": "megatron-lm",
    "ms-swift": "swift",
    "mcore-bridge": "swift",
    "hybrid-model": "hybrid",
}
"""Other names that users give the producers."""
PACKAGES = {
    "mcore_bridge": "swift",
    "swift": "swift",
    "slime_plugins": "slime",
    "slime": "slime",
    "mbridge": "mbridge",
    "megatron.bridge": "bridge",
    "megatron.core": "megatron-lm",
}
"""The Python package of each producer. A producer may also use the packages listed later."""
ARGUMENTS = {
    "tuner_type": "swift",
    "train_type": "swift",
    "hf_checkpoint": "slime",
    "rollout_batch_size": "slime",
    "make_vocab_size_divisible_by": "megatron-lm",
}
"""An argument that shows each producer. A producer may also have the arguments listed later."""
SETTINGS_IN_CODE: dict[str, dict[str, Any]] = {
    # This router feeds log-odds to Megatron's sigmoid, which gives back the softmax probabilities.
    "megatron.bridge.models.ernie.ernie_router": {"moe_router_score_function": "softmax"},
}
"""Python modules that change what a model computes, with the settings that the model then has."""
