"""Turn an HF config into the settings and the arguments with which Megatron builds the model."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from unshard.arch import Link, Scope, Spec, UnshardError
from unshard.arch.megatron import modules
from unshard.arch.megatron.settings import (
    ARGUMENT_NAMES,
    BY_WAVELENGTH,
    PER_LAYER_LISTS,
    TIED,
    YARN_LENGTH,
    by_wavelength,
)
from unshard.converters.configs.compare_with_run import hf_activation
from unshard.converters.configs.hf_config import Config, is_tied
from unshard.converters.configs.rope import scaling_of

Settings = dict[str, Any]
_ACTIVATION_FLAGS = {"silu": "swiglu", "relu2": "squared_relu", "quick_gelu": "quick_geglu"}
_VOCABULARY_STEP = 128


def run_settings(spec: Spec, config: Config, links: Collection[Link], stacked: bool) -> Settings:
    """Return the settings with which Megatron builds this model.

    They come from the spec's tables, read from right to left, and from the shapes in `links`.
    `stacked` says that the checkpoint has one key for all the decoder's layers.
    """
    language, scope = spec.language, spec.scope(config).at(run=None)
    inverse = {expr: field for field, expr in language.from_run.items() if _is_setting(str(expr))}
    settings: Settings = {}
    for name, expr in (
        ("max_position_embeddings", "max_position_embeddings"),
        *inverse.items(),
        *language.expects.items(),
        *((setting, field) for field, setting in language.settings.items()),
    ):
        with suppress(UnshardError):  # The config may lack an optional field.
            settings[str(name)] = scope.value(expr)
    layers = scope.size("num_hidden_layers")
    settings |= modules.sizes_in(links, layers, stacked)
    settings.setdefault("ffn_hidden_size", settings.get("moe_ffn_hidden_size"))
    settings |= {TIED: bool(is_tied(config, spec)), "vocab_size": scope.size("vocab_size")}
    settings |= {"num_layers": layers, "mtp_num_layers": spec.mtp_layers(config) or None}
    wrapper = f"{spec.text.megatron}." if spec.text and spec.text.megatron else ""
    decoder = _names_by_layer(links, wrapper + modules.DECODER)
    if language.sublayers:
        _split_blocks_into_layers(settings, len(language.sublayers))
    if settings.get("experimental_attention_variant") == "gated_delta_net":
        settings["linear_attention_freq"] = [int(_has(names, modules.DECAY)) for names in decoder]
    if "layer_pattern" in settings or language.sublayers:
        prediction = _names_by_layer(links, wrapper + modules.MTP_SUBLAYERS)
        patterns = [_pattern(decoder, scope, first_block=0)]
        patterns += [_pattern(prediction, scope, first_block=layers)] * spec.mtp_layers(config)
        settings |= {"hybrid_layer_pattern": "/".join(patterns), "num_layers": len(decoder)}
        for name in ("layer_pattern", "mtp_pattern", "moe_layer_freq"):
            settings.pop(name, None)
    return settings


def _is_setting(expr: str) -> bool:
    return expr.isidentifier() and expr not in ("None", "True", "False")


def _split_blocks_into_layers(settings: Settings, size: int) -> None:
    """Renumber the settings of each block for a model that has `size` layers in a block."""
    for name in PER_LAYER_LISTS:
        if isinstance(marks := settings.get(name), list):
            settings[name] = [each for mark in marks for each in (mark, *[0] * (size - 1))]
    if full := settings.get("full_attention_layers"):
        settings["full_attention_layers"] = [block * size for block in full]


def _names_by_layer(links: Iterable[Link], stack: str) -> list[list[str]]:
    """Return the names of the tensors within each layer of a stack."""
    found: dict[int, list[str]] = {}
    for link in links:
        number, _, name = link.megatron.removeprefix(f"{stack}.").partition(".")
        if number.isdigit():
            found.setdefault(int(number), []).append(name)
    return [found[number] for number in sorted(found)]


def _has(names: Iterable[str], piece: str) -> bool:
    return any(piece in name for name in names)


def _pattern(layers: Iterable[list[str]], scope: Scope, first_block: int) -> str:
    """Return the letter of each layer in `hybrid_layer_pattern`.

    A layer's modules tell its letter, except for the kind of attention. A family whose attention
    is not plain gives the letter as its value `attention_letter`.
    """
    letters, block = [], first_block
    for names in layers:
        letter = next(found for key, found in modules.LAYER_LETTERS.items() if _has(names, key))
        if letter == "*" and "attention_letter" in scope:
            letter = scope.at(layer=block)["attention_letter"]
            block += 1
        letters.append(letter)
    return "".join(letters)


def as_arguments(settings: Settings) -> Settings:
    """Return the settings under the names of Megatron-LM's `args`, both the old and the new."""
    args = {name: value for name, value in settings.items() if name != "dense_layers"}
    scaling = scaling_of(args.pop("rope_scaling", None))
    activation = hf_activation(args.pop("activation", None))
    full, window = args.pop("full_attention_layers", None), args.pop("window_size", None)
    layers = range(args["num_layers"])
    args |= {old: args[new] for new, old in ARGUMENT_NAMES.items() if new in args}
    args |= {flag: activation == name for name, flag in _ACTIVATION_FLAGS.items()}
    args |= {
        "untie_embeddings_and_output_weights": not args.pop(TIED),
        "group_query_attention": "num_query_groups" in args,
        "num_experts": args.pop("num_moe_experts", None) or None,
        "seq_length": args.get("seq_length") or args.get("max_position_embeddings"),
        # Otherwise the tokenizer's length would decide, and many models have more rows than tokens.
        "padded_vocab_size": -(-args["vocab_size"] // _VOCABULARY_STEP) * _VOCABULARY_STEP,
        "window_size": (window - 1, 0) if window else None,
        "window_attn_skip_freq": [int(n not in full) for n in layers] if window and full else None,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "add_position_embedding": True,
        "ckpt_format": "torch_dist",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    if (args.get("moe_router_num_groups") or 1) == 1:
        args |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    if type(args.get("rotary_base")) is float and args["rotary_base"].is_integer():
        args["rotary_base"] = int(args["rotary_base"])
    if activation in ("gelu", "gelu_pytorch_tanh") and not args.get("gated_linear_unit"):
        args["bias_gelu_fusion"] = activation != "gelu"  # The fused kernel has the tanh form.
    elif activation not in _ACTIVATION_FLAGS:
        args["activation"] = activation
    return args | _scaling_arguments(scaling, latent=bool(args.get("multi_latent_attention")))


def _scaling_arguments(scaling: Settings, latent: bool) -> Settings:
    """Return the arguments for HF's RoPE scaling. Latent attention has arguments of its own."""
    kind, factor = scaling["rope_type"], scaling.get("factor") or 1.0
    if kind == "yarn":
        prefix = "" if latent else "yarn_"
        stated: Settings = {
            name: scaling[name] for name in ("mscale", "mscale_all_dim") if name in scaling
        }
        lengths = {"original_max_position_embeddings": YARN_LENGTH, "beta_fast": 32, "beta_slow": 1}
        stated |= {
            prefix + n: scaling[n] for n, usual in lengths.items() if scaling.get(n, usual) != usual
        }
        if not scaling.get("truncate", True):
            stated["yarn_correction_range_round_to_int"] = False
        switch = "rope_type" if latent else "position_embedding_type"
        return {switch: "yarn", "rotary_scaling_factor": factor, **stated}
    if kind == BY_WAVELENGTH:
        fixed = by_wavelength(factor, 1.0, 4.0, 8192)
        unusual = {f"rope_{n}": v for n, v in scaling.items() if fixed.get(n, v) != v}
        return {"use_rope_scaling": True, "rope_scaling_factor": factor, **unusual}
    if kind == "linear":
        return {"rotary_seq_len_interpolation_factor": factor}
    if kind not in ("default", "mrope"):
        return {f"{kind}_rope_scaling": True}
    return {"rope_type": "rope"} if latent else {"use_rope_scaling": False}
