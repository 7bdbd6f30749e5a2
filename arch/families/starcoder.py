"""BigCode's StarCoder2: Mistral's attention, with GPT-2's norms, biases and MLP."""

from unshard.arch.families.blocks import FINAL_LAYER_NORM, LAYER_NORMS, plain_mlp
from unshard.arch.families.mistral import MISTRAL

STARCODER2 = MISTRAL.derive(
    "starcoder2",
    classes="Starcoder2",
    without=("rms_norm_eps",),
    defaults={
        "num_key_value_heads": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "norm_epsilon": 1e-5,
        "sliding_window": None,
        "use_bias": True,
        "tie_word_embeddings": True,
    },
    values={"attention_bias": "use_bias"},
    model=(FINAL_LAYER_NORM,),
    layer=(
        *LAYER_NORMS,
        *plain_mlp("mlp", "mlp.c_fc", "mlp.c_proj", "intermediate_size", "use_bias"),
    ),
    settings={"norm_epsilon": "layernorm_epsilon"},
    expects={"normalization": "'LayerNorm'", "gated_linear_unit": False},
    from_run={"use_bias": "add_bias_linear"},
)

FAMILIES = (STARCODER2,)
