"""rednote's dots.llm1: Qwen3's attention, and DeepSeek-V3's experts."""

from unshard.arch.families.blocks import FULL_LAYERS, layer_is
from unshard.arch.families.moe import SIGMOID_MOE

DOTS1 = SIGMOID_MOE.derive(
    "dots1",
    classes="Dots1",
    defaults={
        "num_key_value_heads": 32,
        "first_k_dense_replace": 0,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "sliding_window": 4096,
        "max_window_layers": 62,
        "layer_types": None,
    },
    values={
        "qk_norm": True,
        "window": "sliding_window",
        "sliding": layer_is("sliding_attention", "layer >= max_window_layers"),
    },
    expects={"full_attention_layers": FULL_LAYERS},
    from_run={
        "sliding_window": "None",
        "attention_bias": "add_bias_linear",
        "scoring_func": "'sigmoid'",
        "topk_method": "'noaux_tc'",
        "moe_layer_freq": 1,
    },
)

FAMILIES = (DOTS1,)
