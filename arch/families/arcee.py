"""Arcee's AFM: Llama, with an ungated MLP."""

from unshard.arch.families.blocks import plain_mlp
from unshard.arch.families.llama import LLAMA

ARCEE = LLAMA.derive(
    "arcee",
    classes="Arcee",
    defaults={"hidden_act": "relu2", "rms_norm_eps": 1e-5},
    layer=plain_mlp("mlp", "mlp.up_proj", "mlp.down_proj", "intermediate_size", "mlp_bias"),
    expects={"gated_linear_unit": False},
)

FAMILIES = (ARCEE,)
