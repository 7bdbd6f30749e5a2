"""Other models that hold any plain transformer, and how to tell who built a Megatron model."""

from typing import NamedTuple

from unshard.arch.language.fused import Fused, Module
from unshard.arch.language.parts import Naming


class ModelClass(NamedTuple):
    """A model class other than `GPTModel`."""

    name: str
    marker: str
    """A piece of a name that only this class has."""
    naming: Naming


_KV_ROWS = "num_key_value_heads * head_dim"
HYBRID = ModelClass(
    "hybrid",
    "decoder.final_norm",
    Naming(
        renames={"decoder.final_layernorm": "decoder.final_norm"},
        sublayers=(("input_layernorm", "self_attention"), ("pre_mlp_layernorm", "mlp")),
    ),
)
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
MODEL_CLASSES = HYBRID, VERL_MODULES

SPELLINGS = {
    "megatronbridge": "bridge",
    "nemo": "bridge",
    "lm": "megatron-lm",
    "megatron": "megatron-lm",
    "megatronlm": "megatron-lm",
    "mcore": "megatron-lm",
    "msswift": "swift",
    "mcorebridge": "swift",
    "hybridmodel": "hybrid",
}
"""What users also call the producers, without dashes."""
PACKAGES = {
    "mcore_bridge": "swift",
    "swift": "swift",
    "slime_plugins": "slime",
    "slime": "slime",
    "mbridge": "mbridge",
    "megatron.bridge": "bridge",
    "megatron.core": "megatron-lm",
}
"""Whose classes a producer builds with. Each may also use those of the ones after it."""
ARGUMENTS = {
    "tuner_type": "swift",
    "train_type": "swift",
    "hf_checkpoint": "slime",
    "rollout_batch_size": "slime",
    "make_vocab_size_divisible_by": "megatron-lm",
}
"""Arguments that a producer adds to those of the ones after it."""
