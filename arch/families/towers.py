"""What multimodal families have in common."""

from typing import Any

from unshard.arch import FusedQKV, Linear, Naming, Norm, Part, Spec
from unshard.arch.language.parts import Producer

IN_MODEL = {"model.": "model.language_model."}
"""`moved`, for a Hub that has the language model beside `model.visual`."""
MROPE = {"mrope_section": "rope_scaling.mrope_section or run"}
"""For `expects`. A config that gives no sections leaves them to its class."""
IN_SWIFT = "visual.{}"
"""ms-swift has one module around all that is not the language model."""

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
"""A vision transformer's attention, built from Megatron's layers."""


def language_model(spec: Spec, config: str = "text_config", **fields: Any) -> Part:
    return Part(name="text", spec=spec, config=config, megatron="language_model", **fields)


def multimodal(name: str, classes: str, text: Part, *parts: Part, **fields: Any) -> Spec:
    fields.setdefault("class_names", {"lm": f"{classes}ForConditionalGeneration"})
    return Spec(name=name, classes=classes, text=text, parts=parts, derivable=False, **fields)


def module(name: str, hf: str, when: str | bool = True, **depth: str) -> Part:
    """An HF module that Megatron's model holds as it is, under the last piece of its name."""
    return Part(name=name, megatron=hf.rpartition(".")[2], hf=hf, depth=dict(depth), when=when)


def kept_whole(part: Part, megatron: str) -> Part:
    return part.model_copy(update={"megatron": megatron, "whole": True})


def towers_at(*parts: Part, **places: str) -> tuple[Naming, ...]:
    """For each producer, the module that keeps these parts whole; `{}` is a part's own."""
    producers: dict[Any, str] = dict(places)
    return tuple(_naming(parts, producer, place) for producer, place in producers.items())


def _naming(parts: tuple[Part, ...], producer: Producer, place: str) -> Naming:
    return Naming(producers=(producer,), parts=placed(parts, place))


def placed(parts: tuple[Part, ...], place: str) -> tuple[Part, ...]:
    return tuple(kept_whole(part, place.format(part.megatron)) for part in parts)
