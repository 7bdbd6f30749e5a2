"""DeepSeek's models: multi-head latent attention, and routed experts beside shared ones."""

from unshard.arch import Fused, Linear, Module, Naming, Norm, Rule
from unshard.arch.families.blocks import DENSE_BY_TYPE, MLP_TYPES_FROM_RUN, replicated
from unshard.arch.families.moe import SHARED_EXPERTS, SIGMOID_MOE, SOFTMAX_MOE

H, Q, KV = "hidden_size", "q_lora_rank", "kv_lora_rank"


def _linear(megatron: str, hf: str, rows: str, columns: str, when: str = "True") -> Linear:
    megatron, hf = f"self_attention.linear_{megatron}", f"self_attn.{hf}"
    return Linear(megatron=megatron, hf=hf, shape=(rows, columns), when=when)


DEEPSEEK_V3 = SIGMOID_MOE.derive(
    "deepseek_v3",
    classes="DeepseekV3",
    without=("self_attention.linear_qkv", "head_dim", "num_key_value_heads", "rotary_percent"),
    defaults={
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "rope_interleave": True,
    },
    values={
        "q_width": "num_attention_heads * (qk_nope_head_dim + qk_rope_head_dim)",
        "kv_width": "num_attention_heads * (qk_nope_head_dim + v_head_dim)",
        "attention_letter": "'+'",
    },
    layer=(
        _linear("q_proj", "q_proj", "q_width", H, when=f"not {Q}"),
        _linear("q_down_proj", "q_a_proj", Q, H, when=Q),
        Norm(megatron="self_attention.q_layernorm", hf="self_attn.q_a_layernorm", width=Q, when=Q),
        _linear("q_up_proj", "q_b_proj", "q_width", Q, when=Q),
        _linear("kv_down_proj", "kv_a_proj_with_mqa", f"{KV} + qk_rope_head_dim", H),
        Norm(megatron="self_attention.kv_layernorm", hf="self_attn.kv_a_layernorm", width=KV),
        _linear("kv_up_proj", "kv_b_proj", "kv_width", KV),
        _linear("proj", "o_proj", H, "num_attention_heads * v_head_dim"),
    ),
    settings={
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
    },
    expects={"multi_latent_attention": True, "qk_layernorm": True},
    from_run={
        Q: Q,
        KV: KV,
        "num_key_value_heads": "num_attention_heads",
        # vLLM and SGLang read these fields, though transformers does not.
        "topk_method": "'noaux_tc'",
        "scoring_func": "'sigmoid'",
        "moe_layer_freq": 1,
    },
    needs={
        "rope_interleave": "Megatron's latent attention pairs adjacent rotary channels",
        "not attention_bias": "Megatron's latent attention has no biases",
    },
)

DEEPSEEK_V2 = DEEPSEEK_V3.derive(
    "deepseek_v2",
    classes="DeepseekV2",
    without=("mlp.router.expert_bias", *DEEPSEEK_V3.needs),
    defaults={
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 1.0,
        "n_shared_experts": 2,
        "n_group": None,
        "topk_group": None,
        "norm_topk_prob": False,
        "num_experts_per_tok": 6,
    },
    expects={
        "moe_router_score_function": "'softmax'",
        "moe_router_pre_softmax": "not norm_topk_prob",
    },
    from_run={
        "norm_topk_prob": False,  # transformers' class never normalises.
        "topk_method": "'group_limited_greedy' if moe_router_num_groups > 1 else 'greedy'",
        "scoring_func": "'softmax'",
    },
    needs={"not attention_bias": DEEPSEEK_V3.needs["not attention_bias"]},
)


def indexer(when: str = "True") -> tuple[Rule, ...]:
    """Return the rules of the indexer, which picks the positions that sparse attention reads."""
    megatron, hf = "self_attention.core_attention.indexer.", "self_attn.indexer."
    shapes = {
        "wq_b": ("index_n_heads * index_head_dim", Q),
        "wk": ("index_head_dim", H),
        "weights_proj": ("index_n_heads", H),
    }
    return (
        *(
            Linear(
                megatron=f"{megatron}linear_{name}",
                hf=hf + name,
                shape=shape,
                cut="replicated",
                when=when,
            )
            for name, shape in shapes.items()
        ),
        Norm(
            megatron=f"{megatron}k_norm",
            hf=f"{hf}k_norm",
            width="index_head_dim",
            bias=True,
            when=when,
        ),
    )


def slime_indexer(when: str = "True") -> Naming:
    """Return slime's naming: its indexer is part of the attention, with each head's halves
    swapped."""

    def swapped(name: str, heads: str, columns: tuple[str, ...], bias: bool = False) -> Rule:
        half = f"{heads} * index_head_dim // 2"
        module = Module(hf=f"self_attn.indexer.{name}", sections=("first", "second"), groups=heads)
        return Fused(
            megatron=f"self_attention.{name}",
            sections={"second": half, "first": half},
            groups=heads,
            modules=(module,),
            columns=columns,
            bias=bias,
            replicated=True,
            when=when,
        )

    return Naming(
        producers=("slime",),
        without=tuple(rule.megatron for rule in indexer()),
        layer=(
            swapped("wq_b", "index_n_heads", (Q,)),
            swapped("wk", "1", (H,)),
            swapped("k_norm", "1", (), bias=True),
            replicated(
                "self_attention.weights_proj.weight",
                *("index_n_heads", H),
                hf="self_attn.indexer.weights_proj.weight",
                when=when,
            ),
        ),
    )


DEEPSEEK_V32 = DEEPSEEK_V3.derive(
    "deepseek_v32",
    classes="DeepseekV32",
    defaults={
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 2048,
        "mlp_layer_types": None,
    },
    values={"dense": DENSE_BY_TYPE, "attention_letter": "'D'"},
    layer=indexer(),
    namings=(slime_indexer(),),
    settings={
        "index_head_dim": "dsa_indexer_head_dim",
        "index_n_heads": "dsa_indexer_n_heads",
        "index_topk": "dsa_indexer_topk",
    },
    expects={"experimental_attention_variant": "'dsa'", "dsa_indexer_rope_interleaved": False},
    from_run={"mlp_layer_types": MLP_TYPES_FROM_RUN},
)

# DeepSeekMoE, the first of these models, has Llama's attention.
DEEPSEEK = SOFTMAX_MOE.derive(
    "deepseek",
    classes="Deepseek",
    without=("num_experts",),
    derivable=False,
    defaults={
        "n_shared_experts": None,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
    },
    values={
        "num_experts": "n_routed_experts",
        "dense": "layer < first_k_dense_replace or layer % moe_layer_freq",
    },
    layer=SHARED_EXPERTS,
    settings={"n_routed_experts": "num_moe_experts"},
)

FAMILIES = DEEPSEEK, DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V32
