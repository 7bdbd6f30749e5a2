"""The settings with which Megatron builds the model that a config describes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unshard.arch import Link, Spec, UnshardError
from unshard.arch.megatron import modules
from unshard.arch.megatron.settings import ACTIVATIONS, ARGUMENT_NAMES, RESTORED, TIED, YARN_LENGTH
from unshard.converters.configs.compare import hf_activation
from unshard.converters.configs.hf import Config, is_tied
from unshard.converters.configs.rope import scaling_of

Settings = dict[str, Any]
_ACTIVATION_FLAGS = {"silu": "swiglu", "relu2": "squared_relu", "quick_gelu": "quick_geglu"}


def run_settings(spec: Spec, config: Config, links: Mapping[str, Link], stacked: bool) -> Settings:
    """The spec's tables, read from right to left."""
    language, scope = spec.language, spec.scope(config).at(run=None)
    inverse = {expr: field for field, expr in language.from_run.items() if str(expr).isidentifier()}
    settings: Settings = {}
    for name, expr in (
        *inverse.items(),
        *language.expects.items(),
        *((s, f) for f, s in language.settings.items()),
    ):
        with suppress(UnshardError):  # The config need not have a field that it only may have.
            settings[str(name)] = scope.value(expr)
    layers = scope.size("num_hidden_layers")
    settings |= modules.sizes_in(links.values(), layers, stacked)
    settings.setdefault("ffn_hidden_size", settings.get("moe_ffn_hidden_size"))
    settings |= {TIED: bool(is_tied(config, spec)), "vocab_size": scope.size("vocab_size")}
    settings["mtp_num_layers"] = spec.mtp_layers(config) or None
    if language.sublayers:
        sparse = settings.pop("moe_layer_freq", [0] * layers)
        settings["layer_pattern"] = "".join("*E" if experts else "*-" for experts in sparse)
        settings["num_layers"] = 2 * layers
    return settings


def as_arguments(settings: Settings) -> Settings:
    """Under the names of Megatron-LM's `args`."""
    run = dict(settings)
    scaling, activation = (
        scaling_of(run.pop("rope_scaling", None)),
        hf_activation(run.pop("activation", None)),
    )
    pattern = "/".join(filter(None, (run.pop("layer_pattern", None), run.pop("mtp_pattern", None))))
    full, window = run.pop("full_attention_layers", None), run.pop("window_size", None)
    layers = range(run["num_layers"])
    args = {
        ARGUMENT_NAMES.get(name, name): value
        for name, value in run.items()
        if name != "dense_layers"
    }
    args |= {flag: activation == name for name, flag in _ACTIVATION_FLAGS.items()}
    args |= {
        "untie_embeddings_and_output_weights": not args.pop(TIED),
        "group_query_attention": "num_query_groups" in run,
        "num_experts": args.get("num_experts") or None,
        "seq_length": args.get("max_position_embeddings"),
        "hybrid_layer_pattern": pattern or None,
        "window_size": (window - 1, 0) if window else None,
        "window_attn_skip_freq": [int(n not in full) for n in layers] if window and full else None,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "add_position_embedding": True,
        "ckpt_format": "torch_dist",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if type(args.get("rotary_base")) is float and args["rotary_base"].is_integer():
        args["rotary_base"] = int(args["rotary_base"])
    if activation in ACTIVATIONS and activation not in (*_ACTIVATION_FLAGS, "gelu"):
        args["activation"] = activation
    return args | _scaling_arguments(scaling, latent=bool(run.get("multi_latent_attention")))


def _scaling_arguments(scaling: Settings, latent: bool) -> Settings:
    kind, factor = scaling["rope_type"], scaling.get("factor")
    if kind == "yarn":
        prefix = "" if latent else "yarn_"
        stated: Settings = {
            name: scaling[name] for name in ("mscale", "mscale_all_dim") if name in scaling
        }
        lengths = {"original_max_position_embeddings": YARN_LENGTH, "beta_fast": 32, "beta_slow": 1}
        stated |= {
            prefix + n: scaling[n] for n, usual in lengths.items() if scaling.get(n, usual) != usual
        }
        switch = "rope_type" if latent else "position_embedding_type"
        return {switch: "yarn", "rotary_scaling_factor": factor, **stated}
    if "low_freq_factor" in scaling:
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    if kind == "linear":
        return {"rotary_seq_len_interpolation_factor": factor}
    return {"rope_type": "rope"} if latent else {"use_rope_scaling": False}


def flags_to_repeat(args: Settings) -> list[str]:
    """Those that `--use-checkpoint-args` does not restore, and that are not the default."""
    flags = []
    for name, value in args.items():
        if name not in RESTORED and value and value != _DEFAULTS.get(name):
            text = (
                ",".join(map(str, value))
                if isinstance(value, tuple)
                else str(value).replace(" ", "")
            )
            flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f" {text}"))
    return flags


_DEFAULTS = {
    "norm_epsilon": 1e-5,
    "softmax_type": "vanilla",
    "gated_linear_unit": True,
    "moe_router_num_groups": 1,
    "moe_router_group_topk": 1,
}
