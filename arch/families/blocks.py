"""Rules and expressions that several lineages share."""

from typing import Any

from unshard.arch import Direct, Fused, FusedQKV, GateUp, Linear, Module, Norm, Rule, Spec
from unshard.arch.language.expr import Expr
from unshard.arch.language.rules import Parallel
from unshard.arch.language.variants import named
from unshard.arch.names.megatron import hybrid_naming

FULL_LAYERS = "window and [layer for layer in range(num_hidden_layers) if not sliding]"
"""The layers without a window, for `expects`. The family defines the value `sliding`."""
TYPES_FROM_RUN = (
    "['full_attention' if not window_size or layer in full_attention_layers "
    "else 'sliding_attention' for layer in range(num_layers)]"
)
MLP_TYPES_FROM_RUN = (
    "['dense' if layer in dense_layers else 'sparse' for layer in range(num_layers)]"
)
ROTATES = "no_rope_layers[layer] if no_rope_layers else (layer + 1) % no_rope_layer_interval"
NO_ROPE = "[int(not rotates) for layer in range(num_hidden_layers)]"
"""A mark for each layer without rotary, for `expects`. The family defines the value `rotates`."""

JOINED_GATE_UP = GateUp(megatron="mlp.linear_fc1", gate="mlp.gate_up_proj", up="mlp.gate_up_proj")
FINAL_LAYER_NORM = Norm(megatron="decoder.final_layernorm", hf="model.norm", bias=True)
LAYER_NORMS = (
    Norm(megatron="input_layernorm", hf="input_layernorm", bias=True),
    Norm(megatron="pre_mlp_layernorm", hf="post_attention_layernorm", bias=True),
)


def same_names(*names: str) -> dict[str, str]:
    """Return a table that maps each name to itself."""
    return {name: name for name in names}


def replicated(name: str, *shape: str, hf: str = "", when: Expr = True) -> Rule:
    """Return the rule of a tensor that each TP rank holds whole. `hf` defaults to `name`."""
    return Direct(megatron=name, hf=hf or name, shape=shape, cut="replicated", when=when)


def exact(
    name: str, hf: str, *shape: Expr, when: Expr = True, cut: Parallel = "replicated"
) -> Rule:
    """Return the rule of a tensor that is never cast, because it is fp32 or holds integers."""
    return Direct(megatron=name, hf=hf, shape=shape, cut=cut, keep_dtype=True, when=when)


def linear(
    megatron: str, hf: str, rows: Expr, columns: Expr, cut: Parallel, when: Expr = True
) -> Rule:
    """Return the rule of a linear module without a bias."""
    return Linear(megatron=megatron, hf=hf, shape=(rows, columns), cut=cut, when=when)


def gated_qkv(
    gate: Module, heads: str = "num_attention_heads", groups: str = "num_key_value_heads"
) -> Rule:
    """Return the rule of a QKV matrix that has the rows of an output gate after the queries.

    Megatron  [q0 q1 g0 g1 k0 v0 | q2 q3 g2 g3 k1 v1]
    """
    queries, keys = f"{heads} * head_dim", f"{groups} * head_dim"
    return Fused(
        megatron="self_attention.linear_qkv",
        sections={"q": queries, "output_gate": queries, "k": keys, "v": keys},
        groups=groups,
        modules=(gate, *(Module(hf=f"self_attn.{part}_proj", sections=(part,)) for part in "qkv")),
        rotary={"q": "head_dim", "k": "head_dim"},
    )


GATED_QKV = gated_qkv(Module(hf="self_attn.gate_proj", sections=("output_gate",)))
UNFUSED_NORMS = same_names("input_layernorm", "pre_mlp_layernorm")
"""The `dist_keys` of a layer whose norms are modules of their own, even with TransformerEngine."""


def two_layers(spec: Spec, **changes: Any) -> Spec:
    """Return a family that every producer builds with two Megatron layers for each block.

    `changes` are the arguments of `hybrid_naming`.
    """
    return named(spec, hybrid_naming(**changes))


def layer_is(kind: str, otherwise: str, field: str = "layer_types") -> str:
    """Return the condition that the config's list `field` gives this layer the type `kind`.

    transformers 5 writes such lists. For an older config, the condition is `otherwise`.
    """
    return f"{field}[layer] == '{kind}' if {field} else {otherwise}"


DENSE_BY_TYPE = layer_is("dense", "layer < first_k_dense_replace", "mlp_layer_types")


def attention(hf: str, when: Expr = True, **qkv: Expr) -> tuple[Rule, ...]:
    """Return the rules of Llama's attention, under the HF module `hf`. `qkv` goes to `FusedQKV`."""
    names = {part: f"{hf}.{part}_proj" for part in "qkv"}
    fields = {"megatron": "self_attention.linear_qkv", "bias": "qkv_bias", "when": when}
    shape = "hidden_size", f"num_attention_heads * {qkv.get('value_dim', 'head_dim')}"
    return (
        FusedQKV.model_validate(fields | names | qkv),
        Linear(
            megatron="self_attention.linear_proj",
            hf=f"{hf}.o_proj",
            shape=shape,
            bias="o_bias",
            when=when,
        ),
    )


def head_norms(
    q: str = "self_attn.q_norm", k: str = "self_attn.k_norm", when: Expr = "qk_norm"
) -> tuple[Rule, ...]:
    """Return the rules of the norms that act on each head of Q and of K."""
    return tuple(
        Norm(
            megatron=f"self_attention.{part}_layernorm",
            hf=hf,
            width="head_dim",
            per_head=True,
            when=when,
        )
        for part, hf in (("q", q), ("k", k))
    )


def all_head_norms() -> tuple[Rule, ...]:
    """Return the rules of norms over all of Q and of K. Some producers cut these over TP ranks."""
    return tuple(
        Norm(
            megatron=f"self_attention.{part}_layernorm",
            hf=f"self_attn.{part}_norm",
            width=f"{heads} * head_dim",
            cut="column",
        )
        for part, heads in (("q", "num_attention_heads"), ("k", "num_key_value_heads"))
    )


def norms_after(attention: str, mlp: str) -> tuple[Rule, ...]:
    """Return the rules of norms on the outputs of attention and MLP, under Bridge's names."""
    return (
        Norm(megatron="self_attention.linear_proj.post_layernorm", hf=attention),
        Norm(megatron="mlp.linear_fc2.post_layernorm", hf=mlp),
    )


def norms_after_as(attention: str, mlp: str) -> dict[str, str]:
    """Return the `renames` of a producer that has other names for the `norms_after`."""
    return {
        "self_attention.linear_proj.post_layernorm": attention,
        "mlp.linear_fc2.post_layernorm": mlp,
    }


def gated_mlp(
    megatron: str, hf: str, width: str = "intermediate_size", bias: Expr = False, when: Expr = True
) -> tuple[Rule, ...]:
    """Return the rules of Llama's MLP, under the given Megatron and HF modules."""
    gate, up, down = (f"{hf}.{part}_proj" for part in ("gate", "up", "down"))
    shape = "hidden_size", width
    return (
        GateUp(
            megatron=f"{megatron}.linear_fc1", gate=gate, up=up, width=width, bias=bias, when=when
        ),
        Linear(megatron=f"{megatron}.linear_fc2", hf=down, shape=shape, bias=bias, when=when),
    )


def plain_mlp(
    megatron: str, up: str, down: str, width: str, bias: Expr = False, when: Expr = True
) -> tuple[Rule, ...]:
    """Return the rules of an MLP with no gate."""
    return (
        Linear(
            megatron=f"{megatron}.linear_fc1",
            hf=up,
            shape=(width, "hidden_size"),
            bias=bias,
            when=when,
        ),
        Linear(
            megatron=f"{megatron}.linear_fc2",
            hf=down,
            shape=("hidden_size", width),
            bias=bias,
            when=when,
        ),
    )


def prediction(
    enorm: str, hnorm: str, projection: str, last: str, swapped: Expr = False
) -> tuple[Rule, ...]:
    """Return the rules of what an MTP layer adds to an ordinary layer, given HF's names."""
    shape = "hidden_size", "2 * hidden_size"
    return (
        Norm(megatron="enorm", hf=enorm),
        Norm(megatron="hnorm", hf=hnorm),
        Linear(megatron="eh_proj", hf=projection, shape=shape, swapped_inputs=swapped),
        Norm(megatron="final_layernorm", hf=last),
    )


def mamba(megatron: str, hf: str, when: Expr = True, norm: Expr = True) -> tuple[Rule, ...]:
    """Return the rules of a Mamba-2 mixer.

    The family defines the values `ssm_heads`, `ssm_width`, `ssm_state` and `ssm_kernel`.
    """
    mixed = {"x": "ssm_width", "B": "ssm_state", "C": "ssm_state"}
    inputs = {"z": "ssm_width", **mixed, "dt": "ssm_heads"}

    def sectioned(
        name: str, sections: dict[str, str], bias: str, columns: tuple[Expr, ...]
    ) -> Rule:
        module = Module(hf=f"{hf}.{name}", sections=tuple(sections))
        return Fused(
            megatron=f"{megatron}.{name}",
            sections=dict(sections),
            modules=(module,),
            keyed=True,
            columns=columns,
            bias=bias,
            when=when,
        )

    def vector(name: str, size: str, when: Expr) -> Rule:
        return Direct(
            megatron=f"{megatron}.{name}", hf=f"{hf}.{name}", shape=(size,), cut="column", when=when
        )

    return (
        sectioned("in_proj", inputs, "ssm_in_bias", ("hidden_size",)),
        sectioned("conv1d", mixed, "ssm_conv_bias", (1, "ssm_kernel")),
        *(vector(name, "ssm_heads", when) for name in ("A_log", "D", "dt_bias")),
        vector("norm.weight", "ssm_width", f"{when} and {norm}"),
        Linear(
            megatron=f"{megatron}.out_proj",
            hf=f"{hf}.out_proj",
            shape=("hidden_size", "ssm_width"),
            bias="ssm_out_bias",
            cut="row",
            when=when,
        ),
    )
