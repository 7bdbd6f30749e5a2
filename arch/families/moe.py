"""Rules and base specs that mixture-of-experts families share."""

from unshard.arch import Direct, Experts, Linear, Rule, StackedExperts
from unshard.arch.families.blocks import exact, gated_mlp, linear, prediction
from unshard.arch.families.llama import LLAMA
from unshard.arch.language.expr import Expr


def router(hf: str, bias: bool = False) -> Rule:
    """Return the rule of the router, whose HF module is `hf`."""
    shape = "num_experts", "hidden_size"
    return Linear(megatron="mlp.router", hf=hf, shape=shape, bias=bias, when="not dense")


def fp32_router(hf: str) -> Rule:
    """Return the rule of a router whose weight the model keeps in fp32."""
    shape = "num_experts", "hidden_size"
    return exact("mlp.router.weight", f"{hf}.weight", *shape, when="not dense")


def latent_projections(down: str, up: str, width: str) -> tuple[Rule, ...]:
    """Return the rules of the matrices around routed experts that work at a smaller `width`."""
    return (
        linear("mlp.fc1_latent_proj", down, width, "hidden_size", "replicated", "not dense"),
        linear("mlp.fc2_latent_proj", up, "hidden_size", width, "replicated", "not dense"),
    )


def numbered_experts(hf: str, width: str, hidden: str = "hidden_size") -> Rule:
    """Return the rule of experts whose gate, up and down matrices are called w1, w3 and w2."""
    return Experts(
        megatron="mlp.experts",
        hf=hf,
        gate="w1",
        up="w3",
        down="w2",
        width=width,
        hidden=hidden,
        when="not dense",
    )


def stacked_experts(hidden: str = "hidden_size") -> Rule:
    """Return the rule of experts that are published as transformers 5 holds them in memory."""
    return StackedExperts(
        megatron="mlp.experts",
        gate="mlp.experts.gate_up_proj",
        up="mlp.experts.gate_up_proj",
        down="mlp.experts.down_proj",
        width="moe_intermediate_size",
        hidden=hidden,
        when="not dense",
    )


def router_bias(hf: str, when: Expr = "not dense") -> Rule:
    """Return the rule of the bias that balances the experts' load. It is never cast."""
    return Direct(
        megatron="mlp.router.expert_bias", hf=hf, shape=("num_experts",), keep_dtype=True, when=when
    )


def shared_expert(hf: str, width: str, when: Expr = "not dense") -> tuple[Rule, ...]:
    """Return the rules of the expert that every token passes through."""
    return gated_mlp("mlp.shared_experts", hf, width, when=when)


SHARED_EXPERTS = shared_expert(
    "mlp.shared_experts",
    "n_shared_experts * moe_intermediate_size",
    "n_shared_experts and not dense",
)

SOFTMAX_MOE = LLAMA.derive(
    "softmax_moe",
    without=("attention_bias", "mlp_bias", "num_moe_experts"),
    synonyms={"num_experts": "num_local_experts"},
    defaults={"attention_bias": False},
    values={"mlp_bias": False, "dense": False},
    layer=(
        router("mlp.gate"),
        Experts(
            megatron="mlp.experts",
            hf="mlp.experts",
            width="moe_intermediate_size",
            when="not dense",
        ),
    ),
    settings={"num_experts": "num_moe_experts", "num_experts_per_tok": "moe_router_topk"},
    expects={
        "moe_router_score_function": "'softmax'",
        "moe_router_pre_softmax": "not norm_topk_prob",
        "moe_router_topk_scaling_factor": 1.0,
        "moe_router_num_groups": 1,
        "moe_apply_probs_on_input": False,
    },
    from_run={
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "norm_topk_prob": "not moe_router_pre_softmax",
    },
)
"""The base of families whose routed experts have a softmax router."""

SIGMOID_MOE = SOFTMAX_MOE.derive(
    "sigmoid_moe",
    without=("num_experts", "moe_router_pre_softmax"),
    defaults={"norm_topk_prob": True, "n_shared_experts": 1, "num_experts_per_tok": 8},
    values={"num_experts": "n_routed_experts", "dense": "layer < first_k_dense_replace"},
    layer=(router_bias("mlp.gate.e_score_correction_bias"), *SHARED_EXPERTS),
    mtp=prediction("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    mtp_copies={"embed_tokens.weight": "embedding", "shared_head.head.weight": "lm_head"},
    settings={"n_routed_experts": "num_moe_experts"},
    expects={
        "moe_router_score_function": "'sigmoid'",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
        "moe_router_num_groups": "n_group or 1",
        "moe_router_group_topk": "topk_group or 1",
    },
    from_run={
        "norm_topk_prob": "moe_router_topk > 1",
        "first_k_dense_replace": "len(dense_layers)",
        "n_shared_experts": "moe_shared_expert_intermediate_size // moe_ffn_hidden_size",
        "routed_scaling_factor": "moe_router_topk_scaling_factor",
        "n_group": "moe_router_num_groups",
        "topk_group": "moe_router_group_topk",
        "num_nextn_predict_layers": "mtp_num_layers",
    },
    needs={
        "norm_topk_prob or num_experts_per_tok == 1": "Megatron's sigmoid router normalises",
    },
)
"""The base of DeepSeek-V3's kin: a biased sigmoid router, shared experts, and MTP layers."""

BIASED_MOE = SOFTMAX_MOE.derive(
    "biased_moe",
    without=("moe_router_pre_softmax",),
    derivable=False,
    producers=("bridge",),
    layer=(router_bias("mlp.gate.e_score_correction_bias"),),
    expects={
        "moe_router_score_function": "'sigmoid'",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
    },
)
"""The base of families that only Bridge builds: a biased sigmoid router, and nothing more."""
