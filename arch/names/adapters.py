"""What trainers call the tensors of LoRA adapters and of value heads."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_MEGATRON = re.compile(
    r"(?P<module>.+?)(?:\.adapter(?:\.adapter_(?P<part>q|k|v|gate|up))?)?"
    r"\.(?P<factor>(?:linear_in|linear_out|lora_a|lora_b)(?=\.weight)|weight_magnitude)"
    r"(?:\.weight)?(?P<section>\.\w+|_[wv])?",
    re.DOTALL,
)
_PEFT = re.compile(
    r"(?P<module>.+)\.(?P<factor>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight\d*)?",
    re.DOTALL,
)
_SIDES = {
    **dict.fromkeys(("linear_in", "lora_a", "lora_A"), "A"),
    **dict.fromkeys(("linear_out", "lora_b", "lora_B"), "B"),
    **dict.fromkeys(("weight_magnitude", "lora_magnitude_vector"), "magnitude"),
    "lora_embedding_A": "embedding_A",
    "lora_embedding_B": "embedding_B",
}
OTHER_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_|adapter\.linear_)|^prompt_encoder\.")
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OUTER_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.|base_model\.model\.)+")
BASE_LAYER = re.compile(r"\.base_layer(?![^.])")
TRAINED_COPY = re.compile(r"\.modules_to_save(\.[^.]+(?=\.))?(?=\.)")
"""PEFT trains a copy of each module in `modules_to_save`, and keeps the original beside it."""
UNTRAINED_COPY = ".original_module."
MODEL_ROOTS = "base_model.model.", "pretrained_model.", "model.embed_tokens.", "lm_head."
"""How some name in a model begins, whether or not PEFT or TRL wraps it."""
FUSED_GATE_UP = "experts.gate_up_proj"

VALUE_HEADS = "score", "v_head.summary", "value_head"
"""Modules beside the language head, or in its place. Only the first is a name that HF loads."""
REWARD_HEAD = "reward_head.weight"
VALUE_HEAD_FILES = "value_head.safetensors", "value_head.bin"
BESIDE_ADAPTER = "pytorch_model.bin", "model.safetensors"
"""With an adapter, TRL saves nothing but the value head under a whole model's name."""

ASKED_RSLORA = "(use_rslora was asked for)"
"""A flag of Megatron-SWIFT's, which its layers get from PEFT only before 0.19."""


class Factor(NamedTuple):
    module: str
    side: str
    """`A`, `B`, `magnitude`, `embedding_A` or `embedding_B`."""
    part: str = ""
    """The share of a fused layer that it adapts, if not all."""
    peft: bool = False
    """PEFT's layers made it, not Megatron-Bridge's."""
    adapter: str | None = None


def factor_of(name: str, megatron: bool) -> Factor | None:
    if ".lora_" in name and (found := _PEFT.fullmatch(name)):
        return Factor(found["module"], _SIDES[found["factor"]], "", True, found["adapter"])
    suspect = megatron and (".adapter." in name or ".linear_in." in name or ".linear_out." in name)
    if (suspect or (megatron and ".lora_" in name)) and (found := _MEGATRON.fullmatch(name)):
        return Factor(found["module"], _SIDES[found["factor"]], found["part"] or "")
    return None


def producer_of(names: Iterable[str]) -> str | None:
    """Who built a Megatron model, by its adapters: only ms-swift gives them PEFT's layers."""
    factor = next(filter(None, (factor_of(name, megatron=True) for name in names)), None)
    return factor and ("swift" if factor.peft else "bridge")
