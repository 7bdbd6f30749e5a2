"""What multimodal families have in common."""

from typing import Any

from unshard.arch import FusedQKV, Linear, Naming, Norm, Part, Spec
from unshard.arch.language.parts import Producer

IN_MODEL = {"model.": "model.language_model."}
"""`moved`, for a Hub that has the language model beside `model.visual`."""
MROPE = {"mrope_section": "rope_scaling.mrope_section or run"}
"""For `expects`. A config that gives no sections leaves them to its class."""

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


def multimodal(name: str, classes: str, text: Spec, **fields: Any) -> Spec:
    """Its language model is under `language_model`. `hf` and `moved` place that in HF's."""
    placing = {key: fields.pop(key) for key in ("hf", "moved") if key in fields}
    return Spec(
        name=name,
        classes=classes,
        class_names={"lm": f"{classes}ForConditionalGeneration"},
        text=Part(
            name="text", spec=text, config="text_config", megatron="language_model", **placing
        ),
        derivable=False,
        **fields,
    )


def kept_whole(part: Part, megatron: str) -> Part:
    return part.model_copy(update={"megatron": megatron, "whole": True})


def towers_at(*parts: Part, **places: str) -> tuple[Naming, ...]:
    """For each producer, the module that keeps these parts whole; `{}` is a part's own."""
    producers: dict[Any, str] = dict(places)
    return tuple(_naming(parts, producer, place) for producer, place in producers.items())


def _naming(parts: tuple[Part, ...], producer: Producer, place: str) -> Naming:
    moved = tuple(kept_whole(part, place.format(part.megatron)) for part in parts)
    return Naming(producers=(producer,), parts=moved)
