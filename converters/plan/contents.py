"""Sorting a catalogue into the model's body, its heads and its LoRA factors."""

import re
from dataclasses import dataclass, field
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.catalogue import Catalogue
from unshard.converters.sources.names import EMBEDDING
from unshard.converters.sources.tp import ADAPTER
from unshard.converters.tensors import LazyTensor

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER = re.compile(r"^(module\.|pretrained_model\.|base_model\.model\.)+")
_PEFT_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<factor>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight)?",
    re.DOTALL,
)
_SAVED = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_EMBEDDINGS = (
    *(EMBEDDING, "embed_tokens.weight", "wte.weight", "word_embeddings.weight"),
    *("embed_in.weight", "embeddings.weight"),
)


@dataclass
class Contents:
    megatron: bool
    body: dict[str, LazyTensor] = field(default_factory=dict)
    heads: dict[str, LazyTensor] = field(default_factory=dict)
    """Under `lm_head`, `score`, `score_bias` and `reward`."""
    factors: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """Each adapted module's LoRA tensors."""
    saved: set[str] = field(default_factory=set)
    """Tensors that PEFT trained whole, as `modules_to_save`."""

    @property
    def embedding(self) -> str | None:
        """The token embedding's name; among several, the one that fits the head."""
        head = self.heads.get("lm_head")
        found = (n for ending in _EMBEDDINGS for n in self.body if n.endswith(ending))
        names = list(found)
        fitting = (name for name in names if head and self.body[name].shape == head.shape)
        return next(fitting, names[0] if names else None)


def sort_contents(catalogue: Catalogue, config: dict[str, Any]) -> Contents:
    contents = Contents(catalogue.naming == "megatron")
    if contents.megatron:
        _sort_megatron(catalogue, contents)
    else:
        _sort_hf(catalogue, contents)
    body, heads = contents.body, contents.heads
    output = "output_layer" if contents.megatron else "lm_head"
    if (head := body.pop(f"{output}.weight", None)) is not None:
        embedding, vocab = contents.embedding, config.get("vocab_size")
        sizes = [*body[embedding].shape[:1]] if embedding else []
        least = min(sizes + ([vocab] if type(vocab) is int else []), default=2)
        heads["score" if head.shape[:1] < (least,) else "lm_head"] = head
    for module in (output, "score", "v_head.summary"):
        if f"{module}.weight" in body and "score" not in heads:
            heads["score"] = body.pop(f"{module}.weight")
        elif module != output or "score" not in heads:
            continue
        if f"{module}.bias" in body:
            heads["score_bias"] = body.pop(f"{module}.bias")
    if "reward_head.weight" in body:
        heads["reward"] = body.pop("reward_head.weight")
    return contents


def _sort_megatron(catalogue: Catalogue, contents: Contents) -> None:
    for name, tensor in catalogue.tensors.items():
        if ".adapter." in name and (adapter := ADAPTER.fullmatch(name)):
            factor = ".".join(filter(None, (adapter["part"], adapter["factor"].split(".")[0])))
            contents.factors.setdefault(adapter["module"], {})[factor] = tensor
        else:
            contents.body[name] = tensor


def _sort_hf(catalogue: Catalogue, contents: Contents) -> None:
    adapters = set()
    for stored, tensor in catalogue.tensors.items():
        name = _OUTER.sub("", _WRAPPERS.sub("", stored))
        if name.rpartition(".")[2].startswith("_flat_param"):
            raise UnshardError(
                f"{stored} is one of FSDP's flat parameters, which record no names or shapes. "
                "Save with StateDictType.SHARDED_STATE_DICT."
            )
        if ".lora_" in name and (factor := _PEFT_FACTOR.fullmatch(name)):
            adapters.add(factor["adapter"])
            contents.factors.setdefault(factor["module"], {})[factor["factor"]] = tensor
        elif re.search(r"\.(lora_|trainable_tokens_|adapter\.linear_)", name):
            raise UnshardError(
                f"{stored} belongs to a kind of adapter that unshard does not apply, such as "
                "lora_bias or trainable tokens. Merge it with PEFT."
            )
        elif ".original_module." not in name:
            plain = _SAVED.sub("", name).replace(".base_layer.", ".")
            if _SAVED.search(name):
                contents.saved.add(plain)
            if contents.body.setdefault(plain, tensor) != tensor:
                raise UnshardError(f"two tensors would both be {plain}. Save only one of them.")
    if len(adapters) > 1:
        raise UnshardError(
            f"the checkpoint holds several adapters ({listing(sorted(map(str, adapters)))}), and "
            "does not say which are active. Save one of them with PEFT's save_pretrained."
        )
