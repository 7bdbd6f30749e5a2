"""Llama 4: one routed expert beside a shared one, and layers with no rotary."""

from unshard.arch import StackedExperts
from unshard.arch.families.blocks import NO_ROPE, ROTATES, gated_mlp
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import router, shared_expert
from unshard.arch.families.towers import IN_SWIFT, language_model, module, multimodal, towers_at

_STACK = "feed_forward.experts.gate_up_proj"

LLAMA4_TEXT = LLAMA.derive(
    "llama4_text",
    classes="Llama4Text",
    class_names={"lm": "Llama4ForCausalLM"},
    # No run records the model's chunked attention, or its temperature at long range.
    derivable=False,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "moe_layers": None,
        "interleave_moe_layer_step": 1,
        "use_qk_norm": True,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    values={
        "num_experts": "num_local_experts",
        "by_step": "(layer + 1) % interleave_moe_layer_step",
        "dense": "by_step if moe_layers is None else layer not in moe_layers",
        "rotates": ROTATES,
    },
    rotary_interleaved=True,
    layer=(
        *gated_mlp("mlp", "feed_forward", "intermediate_size_mlp", when="dense"),
        router("feed_forward.router"),
        *shared_expert("feed_forward.shared_expert", "intermediate_size"),
        StackedExperts(
            megatron="mlp.experts",
            gate=_STACK,
            up=_STACK,
            down="feed_forward.experts.down_proj",
            width="intermediate_size",
            transposed=True,
            when="not dense",
        ),
    ),
    without=("num_moe_experts", "intermediate_size"),
    settings={"num_local_experts": "num_moe_experts", "num_experts_per_tok": "moe_router_topk"},
    expects={
        "ffn_hidden_size": "intermediate_size_mlp",
        "qk_l2_norm": "use_qk_norm",
        "no_rope_freq": NO_ROPE,
        "moe_router_score_function": "'sigmoid'",
        "moe_apply_probs_on_input": True,
    },
    needs={"num_experts_per_tok == 1": "Megatron's sigmoid router normalises several scores"},
)

_TOWERS = (
    module("vision tower", "vision_model", layers="vision_config.num_hidden_layers or 34"),
    module("projector", "multi_modal_projector"),
)
LLAMA4 = multimodal(
    "llama4",
    "Llama4",
    language_model(LLAMA4_TEXT, hf="language_model"),
    *_TOWERS,
    namings=towers_at(*_TOWERS, swift=IN_SWIFT),
)

FAMILIES = LLAMA4_TEXT, LLAMA4
