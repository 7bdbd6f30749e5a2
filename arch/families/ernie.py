"""Baidu's ERNIE 4.5, which rotates adjacent channels."""

from typing import Any

from unshard.arch import Direct, Experts, Joined, Part, Rule
from unshard.arch.families.blocks import layer_is
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SOFTMAX_MOE, shared_expert
from unshard.arch.families.towers import language_model, multimodal

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "use_bias": False,
}
_VALUES: dict[str, Any] = {"attention_bias": "use_bias", "mlp_bias": "use_bias"}

ERNIE4_5 = LLAMA.derive(
    "ernie4_5",
    classes="Ernie4_5",
    class_names={"lm": "Ernie4_5ForCausalLM"},
    without=("attention_bias", "mlp_bias"),
    defaults=_DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128},
    values=_VALUES,
    rotary_interleaved=True,
    from_run={"use_bias": "add_bias_linear"},
)

ERNIE4_5_MOE = SOFTMAX_MOE.derive(
    "ernie4_5_moe",
    classes="Ernie4_5_Moe",
    without=("num_experts", "num_experts_per_tok", "norm_topk_prob"),
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 4,
        "moe_k": 6,
        "moe_num_experts": 64,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    values=_VALUES
    | {
        "num_experts": "moe_num_experts",
        "norm_topk_prob": True,
        "outside": "layer < moe_layer_start_index or -1 < moe_layer_end_index < layer",
        "dense": "outside or (layer + 1) % moe_layer_interval",
    },
    rotary_interleaved=True,
    layer=(
        Direct(
            megatron="mlp.router.expert_bias",
            hf="mlp.moe_statics.e_score_correction_bias",
            shape=("num_experts",),
            unsqueezed=True,
            keep_dtype=True,
            when="not dense",
        ),
        *shared_expert(
            "mlp.shared_experts",
            "moe_num_shared_experts * moe_intermediate_size",
            "moe_num_shared_experts and not dense",
        ),
    ),
    hf_only=("model.mtp_*",),
    settings={"moe_num_experts": "num_moe_experts", "moe_k": "moe_router_topk"},
    from_run={
        "use_bias": "add_bias_linear",
        "moe_layer_start_index": "len(dense_layers)",
        "moe_num_shared_experts": "moe_shared_expert_intermediate_size // moe_ffn_hidden_size",
    },
)


def _pool(index: int, name: str, router: str) -> tuple[Rule, ...]:
    """Return the rules of the experts for one modality. HF numbers all pools' experts in a row."""
    return (
        Direct(
            megatron=f"mlp.{name}_moe_layer.router.weight",
            hf=f"mlp.gate.{router}",
            shape=("num_experts", "hidden_size"),
            transposed=True,
            when="not dense",
        ),
        Experts(
            megatron=f"mlp.{name}_moe_layer.experts",
            hf="mlp.experts",
            first=f"{index} * num_experts",
            width=f"moe_intermediate_size[{index}]",
            loaded_as=f"mlp.{name}_moe.experts",
            when="not dense",
        ),
    )


# The config is nested as transformers writes it, or flat, with a list entry for each pool.
_VL_TEXT = ERNIE4_5_MOE.derive(
    "ernie4_5_vl_moe_text",
    without=("mlp.router", "mlp.router.expert_bias", "mlp.experts", "moe_num_experts"),
    derivable=False,
    defaults={"mlp_layer_types": None, "moe_num_experts": 64, "moe_intermediate_size": [1536, 512]},
    values={
        "num_experts": "min(numbers(moe_num_experts))",
        "outside": "layer < min(numbers(moe_layer_start_index))",
        "dense": layer_is("dense", "outside", "mlp_layer_types"),
    },
    layer=(
        *_pool(0, "text", "weight"),
        *_pool(1, "vision", "weight_1"),
        Joined(
            megatron="mlp.text_moe_layer.router.expert_bias",
            followed_by=("mlp.vision_moe_layer.router.expert_bias",),
            hf="mlp.moe_statics.e_score_correction_bias",
            shape=("num_experts",),
            along="stack",
            keep_dtype=True,
            when="not dense",
        ),
        *shared_expert(
            "mlp.shared_experts",
            "moe_num_shared_experts * moe_intermediate_size[0]",
            "moe_num_shared_experts and not dense",
        ),
    ),
    stacked=False,
    producers=("bridge",),
    expects={
        "num_moe_experts": "num_experts",
        # Bridge's router feeds log-odds to Megatron's sigmoid, which then gives HF's softmax.
        "moe_router_score_function": "run or 'sigmoid'",
        "mrope_section": "rope_scaling.mrope_section or run",
    },
)
_RESAMPLER = {
    "mlp": "mlp",
    "after_norm": "after_norm",
    **{
        f"{axis}_linear.{name}": f"{axis}_linear.{number}"
        for axis in ("spatial", "temporal")
        for name, number in (("fc1", 0), ("fc2", 2), ("ln", 3))
    },
}
ERNIE4_5_VL_MOE = multimodal(
    "ernie4_5_vl_moe",
    "Ernie4_5_VLMoe",
    language_model(_VL_TEXT),
    *(
        Part(
            name="vision tower",
            megatron="vision_tower",
            hf=hf,
            depth={"blocks": "vision_config.depth or 32"},
            when=when,
        )
        for hf, when in (("model.vision_model", "text_config"), ("vision_model", "not text_config"))
    ),
    *(
        Part(
            name=f"resampler's {hf}",
            megatron=f"resampler_model.{name}",
            hf=f"model.resampler_model.{hf}",
        )
        for name, hf in _RESAMPLER.items()
    ),
    defaults={"text_config": None},
)

FAMILIES = ERNIE4_5, ERNIE4_5_MOE, ERNIE4_5_VL_MOE
