"""The names that trainers give to LoRA factors, value heads and the files that hold them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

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
"""Matches an adapter's tensor that is neither a factor nor the rows of trainable tokens."""
TOKEN_ROWS = re.compile(r"(?P<module>.+)\.trainable_tokens_(?P<kind>delta|original)(\.[^.]+)?")
"""Matches the rows of trainable tokens. Despite the name, a `delta` replaces the base's rows."""
QUANT_STATE = re.compile(
    r"(?P<module>.+?)\.(?:weight\.(?=absmax|quant_|nested_)|(?=SCB$|weight_format$))"
    r"(?P<part>(?:nested_)?(?:absmax|quant_map)|quant_state|SCB|weight_format)"
    r"(?:\.bitsandbytes__\w+)?"
)
"""Matches the entries that bitsandbytes adds to the state dict of a quantised layer."""

WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OUTER_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.|base_model\.model\.)+")
BASE_LAYER = re.compile(r"\.(base_layer|token_adapter)(?![^.])")
"""Matches the steps that PEFT adds to the name of a layer when it wraps the layer."""
TRAINED_COPY = re.compile(r"\.modules_to_save(\.[^.]+(?=\.))?(?=\.)")
"""PEFT trains a copy of each module in `modules_to_save`, and keeps the original beside it."""
UNTRAINED_COPY = ".original_module."
MODEL_ROOTS = "base_model.model.", "pretrained_model.", "model.embed_tokens.", "lm_head."
"""Some name in every model begins with one of these, whether or not PEFT or TRL wraps it."""
_ROOT = re.compile(r"((model|language_model|text_model|llm|thinker|transformer)\.)*[^.]*")
HOLDS_TOWERS = re.compile(r"(?<![^.])(language_model|text_model|llm)\.")
"""Matches a name of a language model that is one part of a model with towers."""
UNDER_HEAD = re.compile(r"(model|transformer)\.|lm_head")
"""Matches how a name begins in a class that has a head around its body."""
THINKER = "thinker."
"""The part of an Omni model that trainers train. It has the language model and the towers."""

FUSED_GATE_UP = "experts.gate_up_proj"
EXPERT_STACKS = "gate_up_proj", "up_proj", "down_proj"
"""The parameters in which transformers 5 stacks a layer's experts, in their order."""
MARKED_TRANSPOSED = "gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter"
"""The model types whose stacks of experts transformers 5 marks with `is_transposed`."""
RUNNING_STATISTICS = "running_mean", "running_var"
"""The buffers that training changes even in a frozen module."""
NOT_LINEAR = re.compile(
    r"(?<![^.])(\w*embed(dings?|_in|_tokens\w*|_positions)?|\w*_emb|wte|wpe|gate|router)\.weight$"
)
"""Matches the matrices of embeddings and routers, which bitsandbytes does not quantise."""

VALUE_HEADS = "score", "v_head.summary", "value_head"
"""Modules beside the language head, or in its place. transformers loads only the first."""
REWARD_HEAD = "reward_head.weight"
VALUE_HEAD_FILES = "value_head.safetensors", "value_head.bin"
BESIDE_ADAPTER = "pytorch_model.bin", "model.safetensors"
"""With an adapter, TRL saves only the value head under the file name of a whole model."""
TRAINED_FILES = (
    *("vit", "non_lora_trainables", "non_lora_state_dict", "trainable_params", "mm_projector"),
)
"""The files in which ms-swift, LLaVA, LongLoRA and their forks save what they trained whole."""
OTHER_VERSION = re.compile(
    r"(?<![a-z])(ema|swa|avg|averaged?|ref(erence)?|init(ial)?|orig(inal)?|pretrain(ed)?|base|best"
    r"|backup|bak|old|teacher|frozen|reward|critic)(?![a-z])",
    re.IGNORECASE,
)
"""Matches the name of a file whose weights are not those of the run's last step."""

ASKED_RSLORA = "(use_rslora was asked for)"
"""The field for Megatron-SWIFT's flag, which does not reach the layers in every release."""


class Factor(NamedTuple):
    """The meaning of a LoRA tensor's name."""

    module: str
    side: str
    """`A`, `B`, `magnitude`, `embedding_A` or `embedding_B`."""
    part: str = ""
    """The share of a fused layer that the factor adapts. It is empty for the whole layer."""
    peft: bool = False
    """Whether PEFT's layers made the factor, and not Megatron-Bridge's."""
    adapter: str | None = None
    """The adapter's name, such as `default`, if the tensor's name has one."""


def factor_of(name: str, megatron: bool) -> Factor | None:
    """Return the meaning of a LoRA tensor's name, or `None` for any other tensor.

    `megatron` says whether Megatron-Bridge's names can occur.

    >>> factor_of("mlp.up_proj.lora_A.default.weight", megatron=False).side
    'A'
    """
    if ".lora_" in name and (found := _PEFT.fullmatch(name)):
        return Factor(found["module"], _SIDES[found["factor"]], "", True, found["adapter"])
    # Searching for these words first is much quicker than matching every name.
    suspect = megatron and (".adapter." in name or ".linear_in." in name or ".linear_out." in name)
    if (suspect or (megatron and ".lora_" in name)) and (found := _MEGATRON.fullmatch(name)):
        return Factor(found["module"], _SIDES[found["factor"]], found["part"] or "")
    return None


def producer_of(names: Iterable[str]) -> str | None:
    """Return who built a Megatron model with adapters. Only ms-swift uses PEFT's layers there."""
    factor = next(filter(None, (factor_of(name, megatron=True) for name in names)), None)
    return factor and ("swift" if factor.peft else "bridge")


def without_wrappers(name: str) -> str:
    """Remove the steps that DDP, FSDP, `torch.compile`, TRL and `PeftModel` add to a name."""
    return OUTER_WRAPPERS.sub("", WRAPPERS.sub("", name))


def in_bare_model(name: str) -> str:
    """Remove the steps that PEFT adds inside a name when it wraps or copies a layer."""
    return BASE_LAYER.sub("", TRAINED_COPY.sub("", name))


def root_of(name: str) -> str:
    """Return a name up to its first step that is more than a container.

    >>> root_of("model.language_model.layers.0.mlp.up_proj.weight")
    'model.language_model.layers'
    """
    found = _ROOT.match(name)
    assert found is not None
    return found[0]


def shared_projections(language: Mapping[str, Any]) -> tuple[str, ...]:
    """Return how the names end of the projections that a folder may hold and no class builds.

    The last layers of some models reuse the keys and values of earlier layers.
    """
    depth, shared = language.get("num_hidden_layers"), language.get("num_kv_shared_layers")
    if type(depth) is not int or type(shared) is not int:
        return ()
    layers = range(depth)[max(depth - shared, 0) :][:1024]
    return tuple(f".{layer}.self_attn.{kind}_proj.weight" for layer in layers for kind in "kv")
