"""Helpers for writing multimodal families."""

from typing import Any

from unshard.arch import FusedQKV, Linear, Naming, Norm, Part, Spec
from unshard.arch.language.parts import Producer

IN_MODEL = {"model.": "model.language_model."}
"""The `moved` of a model that is published with `model.language_model` beside `model.visual`."""
MROPE = {"mrope_section": "rope_scaling.mrope_section or run"}
"""The `expects` of multimodal RoPE. If the config gives no sections, the run's are accepted."""
IN_SWIFT = "visual.{}"
"""The place of a tower in ms-swift, which puts all towers inside one module, `visual`."""

VIT = Spec(
    name="vit",
    classes="",
    layer_prefix="blocks",
    values={
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
        "num_key_value_heads": "num_attention_heads",
        "head_dim": "hidden_size // num_attention_heads",
        "rotary_dim": 0,
        "norm_bias": True,
    },
    layer=(
        Norm(megatron="input_layernorm", hf="norm1", bias="norm_bias"),
        FusedQKV(
            megatron="self_attention.linear_qkv",
            q="attn.qkv",
            k="attn.qkv",
            v="attn.qkv",
            bias=True,
        ),
        Linear(
            megatron="self_attention.linear_proj",
            hf="attn.proj",
            shape=("hidden_size", "hidden_size"),
            bias=True,
        ),
        Norm(megatron="pre_mlp_layernorm", hf="norm2", bias="norm_bias"),
    ),
)
"""The attention and norms of a vision transformer that is built from Megatron's layers."""


def language_model(spec: Spec, config: str = "text_config", **fields: Any) -> Part:
    """Return the part for a language model that Megatron holds under `language_model`."""
    return Part(name="text", spec=spec, config=config, megatron="language_model", **fields)


def multimodal(name: str, classes: str, text: Part, *parts: Part, **fields: Any) -> Spec:
    """Return a family that has a language model and towers. `fields` are fields of `Spec`."""
    fields.setdefault("class_names", {"lm": f"{classes}ForConditionalGeneration"})
    return Spec(name=name, classes=classes, text=text, parts=parts, derivable=False, **fields)


def module(name: str, hf: str, when: str | bool = True, **depth: str) -> Part:
    """Return the part for an HF module that Megatron holds unchanged, under its last name.

    Each of `depth` names a list of layers in the module, and gives the length of the list.
    """
    return Part(name=name, megatron=hf.rpartition(".")[2], hf=hf, depth=dict(depth), when=when)


def kept_whole(part: Part, megatron: str) -> Part:
    """Return the part as HF's own module, which Megatron holds under the name `megatron`."""
    return part.model_copy(update={"megatron": megatron, "whole": True})


def towers_at(*parts: Part, **places: str) -> tuple[Naming, ...]:
    """Return a naming for each producer in `places`, which keeps the parts whole at that place."""
    producers: dict[Any, str] = dict(places)
    return tuple(_naming(parts, producer, place) for producer, place in producers.items())


def _naming(parts: tuple[Part, ...], producer: Producer, place: str) -> Naming:
    return Naming(producers=(producer,), parts=placed(parts, place))


def placed(parts: tuple[Part, ...], place: str) -> tuple[Part, ...]:
    """Return the parts as whole modules at `place`, in which `{}` stands for a part's usual
    name."""
    return tuple(kept_whole(part, place.format(part.megatron)) for part in parts)
