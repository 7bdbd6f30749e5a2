"""Mistral AI's models."""

from unshard.arch import Experts
from unshard.arch.families.blocks import FULL_LAYERS, TYPES_FROM_RUN, layer_is
from unshard.arch.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SOFTMAX_MOE, router, stacked_experts
from unshard.arch.families.towers import language_model, module, multimodal

# Mistral: Llama with no biases, and a sliding window.
MISTRAL = LLAMA.derive(
    "mistral",
    classes="Mistral",
    without=("attention_bias", "mlp_bias"),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    values={"attention_bias": False, "mlp_bias": False, "window": "sliding_window"},
    from_run={"sliding_window": "window_size"},
)

# Mixtral: Mistral's attention, and experts in every layer.
MIXTRAL = SOFTMAX_MOE.derive(
    "mixtral",
    classes="Mixtral",
    without=("moe_intermediate_size", "norm_topk_prob"),
    defaults={
        "num_key_value_heads": 8,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    values={"attention_bias": False, "norm_topk_prob": True, "window": "sliding_window"},
    layer=(
        router("block_sparse_moe.gate"),
        Experts(
            megatron="mlp.experts",
            hf="block_sparse_moe.experts",
            gate="w1",
            up="w3",
            down="w2",
            width="intermediate_size",
        ),
    ),
    # For specs that extend this one with classes whose renames unshard does not know.
    loaded_names={"block_sparse_moe.gate.weight": "mlp.gate.weight"},
    from_run={"intermediate_size": "moe_ffn_hidden_size", "sliding_window": "window_size"},
)

# Ministral: a window in only some layers.
MINISTRAL = MISTRAL.derive(
    "ministral",
    classes="Ministral",
    defaults={"layer_types": None},
    values={"sliding": layer_is("sliding_attention", "True")},
    expects={"full_attention_layers": FULL_LAYERS},
    from_run={"layer_types": TYPES_FROM_RUN},
)

# Ministral 3 scales its queries by position, which no setting of a run records.
MINISTRAL3 = MISTRAL.derive(
    "ministral3",
    classes="Ministral3",
    derivable=False,
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
)

# Mistral 4: DeepSeek-V2's layers, with stacked experts. Past the length of its original context it
# scales its queries by position. Megatron does not, so a run must stay within that length.
MISTRAL4 = DEEPSEEK_V2.derive(
    "mistral4",
    classes="Mistral4",
    derivable=False,
    defaults={
        "q_lora_rank": 1024,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "rope_interleave": True,
    },
    values={"unscaled_length": "rope_scaling.original_max_position_embeddings"},
    layer=(stacked_experts(),),
    expects={
        "seq_length": (
            "min(run or unscaled_length, unscaled_length) "
            "if rope_scaling.llama_4_scaling_beta else run"
        )
    },
    needs={"rope_interleave": DEEPSEEK_V3.needs["rope_interleave"]},
)

# Mistral Small 3.1 has Mistral inside, and later models have Ministral 3 or Mistral 4.
MISTRAL3 = multimodal(
    "mistral3",
    "Mistral3",
    language_model(MISTRAL, hf="language_model", varies=True),
    module("vision tower", "vision_tower", layers="vision_config.num_hidden_layers or 24"),
    module("projector", "multi_modal_projector"),
    defaults={"tie_word_embeddings": True},
)

FAMILIES = MISTRAL, MIXTRAL, MINISTRAL, MINISTRAL3, MISTRAL4, MISTRAL3
