"""StepFun's Step-3.5 and Step-3.7: one output gate for each head, and more heads in a window."""

from unshard.arch import Linear, Module, Part, StackedExperts
from unshard.arch.families.blocks import gated_qkv, prediction
from unshard.arch.families.moe import BIASED_MOE, router, router_bias, shared_expert
from unshard.arch.families.towers import language_model, module, multimodal

_MTP_TYPE = "mtp_layer_types[layer - num_hidden_layers] if predicts else None"

STEP3P5 = BIASED_MOE.derive(
    "step3p5",
    classes="Step3p5",
    without=(
        "num_experts",
        "num_experts_per_tok",
        "num_key_value_heads",
        "rope_theta",
        "rope_scaling",
        "rotary_percent",
    ),
    defaults={
        **dict.fromkeys(("layer_types", "mlp_layer_types", "mtp_layer_types", "moe_layers_enum")),
        **dict.fromkeys(("attention_other_setting", "num_sliding_attention_heads")),
        **dict.fromkeys(
            ("num_attention_groups", "moe_num_experts", "moe_top_k", "share_expert_dim")
        ),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "n_routed_experts": 288,
        "num_experts_per_tok": 8,
        "share_expert_dims": 1280,
        "moe_router_scaling_factor": 1.0,
        "use_head_wise_attn_gate": True,
        "use_qk_norm": True,
        "use_moe_router_bias": True,
        "zero_centered": True,
    },
    values={
        "predicts": "layer >= num_hidden_layers",
        "sliding": f"(layer_types[layer] or ({_MTP_TYPE})) == 'sliding_attention'",
        "other_heads": "attention_other_setting.num_attention_heads",
        "heads": "sliding and (num_sliding_attention_heads or other_heads) or num_attention_heads",
        "full_groups": "num_attention_groups or num_key_value_heads",
        "groups": "sliding and attention_other_setting.num_attention_groups or full_groups",
        "listed": "layer >= 3 if moe_layers_enum is None else layer in numbers(moe_layers_enum)",
        "routed": "mlp_layer_types[layer] == 'sparse' if mlp_layer_types else listed",
        "dense": "predicts or not routed",
        "num_experts": "moe_num_experts or n_routed_experts",
        "routed_scaling_factor": "moe_router_scaling_factor",
        "qk_norm": "use_qk_norm",
    },
    zero_centered=True,
    layer=(
        # megatron-core has a gate row for each channel, so Bridge repeats each head's row.
        gated_qkv(
            Module(hf="self_attn.g_proj", sections=("output_gate",), repeated="head_dim"),
            heads="heads",
            groups="groups",
        ),
        Linear(
            megatron="self_attention.linear_proj",
            hf="self_attn.o_proj",
            shape=("hidden_size", "heads * head_dim"),
        ),
        router("moe.gate"),
        router_bias("moe.router_bias", "use_moe_router_bias and not dense"),
        StackedExperts(
            megatron="mlp.experts",
            gate="moe.gate_proj.weight",
            up="moe.up_proj.weight",
            down="moe.down_proj.weight",
            width="moe_intermediate_size",
            when="not dense",
        ),
        *shared_expert("share_expert", "share_expert_dim or share_expert_dims"),
    ),
    stacked=False,
    mtp=prediction("enorm", "hnorm", "eh_proj", "transformer.shared_head.norm"),
    mtp_lists=(
        *("layer_types", "mlp_layer_types", "rope_theta", "partial_rotary_factors"),
        *("swiglu_limits", "swiglu_limits_shared"),
    ),
    mtp_copies={"transformer.shared_head.output.weight": "lm_head"},
    expects={
        "attention_output_gate": True,
        "num_query_groups": "full_groups",
        "num_moe_experts": "num_experts",
        "moe_router_topk": "moe_top_k or num_experts_per_tok",
    },
    needs={
        "use_head_wise_attn_gate": "Bridge maps the attention only with its gate",
        "zero_centered": "the Hugging Face model always adds one to the scales of its norms",
    },
)

STEP3P7 = multimodal(
    "step3p7",
    "Step3p7",
    language_model(STEP3P5),
    module(
        "vision tower",
        "vision_model",
        resblocks="vision_config.layers or vision_config.num_hidden_layers or 47",
    ),
    Part(
        name="projector",
        megatron="image_insert_embedding.align_projector",
        hf="vit_large_projector",
    ),
)

FAMILIES = STEP3P5, STEP3P7
