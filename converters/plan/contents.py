"""Sorting a catalogue into the model's body, its heads and its LoRA factors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.catalogue import Catalogue
from unshard.converters.plan.config import Config, class_of
from unshard.converters.plan.heads import generates, head_of_class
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
_OTHER_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_|adapter\.linear_)|^prompt_encoder\.")
_SAVED = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_BASE_LAYER = re.compile(r"\.base_layer(?![^.])")
_PLAIN_HEAD = re.compile(r"((?:.+\.)?lm_head|embed_out)\.weight")
_EMBEDDINGS = (
    *(EMBEDDING, "embed_tokens.weight", "wte.weight", "word_embeddings.weight"),
    *("embed_in.weight", "embeddings.weight"),
)


@dataclass
class Contents:
    megatron: bool
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the run that made it."""
    body: dict[str, LazyTensor] = field(default_factory=dict)
    heads: dict[str, LazyTensor] = field(default_factory=dict)
    """Under `lm_head`, `score`, `score_bias` and `reward`."""
    head_module: str | None = None
    score_module: str | None = None
    """Where the language head and the value head were, if their HF class has them there."""
    factors: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """Each adapted module's LoRA tensors."""
    saved: set[str] = field(default_factory=set)
    """Tensors that PEFT trained whole, as `modules_to_save`."""

    @property
    def embedding(self) -> str | None:
        """The token embedding's name; among several, the one that fits the head."""
        head = self.heads.get("lm_head")
        names = [name for ending in _EMBEDDINGS for name in self.body if name.endswith(ending)]
        fitting = (name for name in names if head and self.body[name].shape == head.shape)
        return next(fitting, names[0] if names else None)

    @cached_property
    def adapter_only(self) -> bool:
        """It holds adapters without the weights that they adapt."""
        if not self.factors:
            return False
        held = {name.rpartition(".")[0] for name in self.body if not name.endswith(".bias")}
        modules = [_BASE_LAYER.sub("", module) for module in self.factors]
        # PEFT saves an adapted embedding or head with its adapter, so only the layers tell.
        layers = [module for module in modules if re.search(r"\.\d+\.", module)]
        if layers:
            return not held.issuperset(layers)
        return not any(re.search(r"\.\d+\.", module) for module in held)


def sort_contents(catalogue: Catalogue, config: Config, has_spec: bool = True) -> Contents:
    contents = Contents(catalogue.naming == "megatron")
    (_sort_megatron if contents.megatron else _sort_hf)(catalogue, contents)
    stated = class_of(config)
    # Another kind of class may mean something else by these names.
    if has_spec or not stated or head_of_class(stated) or generates(config):
        _take_language_head(contents, config, has_spec)
        _take_value_head(contents, config, has_spec)
    return contents


def _take_language_head(contents: Contents, config: Config, has_spec: bool) -> None:
    """Some critics keep their value head in its place."""
    body, module = contents.body, "output_layer" if contents.megatron else "lm_head"
    if not has_spec:
        found = [head[1] for head in map(_PLAIN_HEAD.fullmatch, body) if head]
        module = found[0] if len(found) == 1 else module
    if (head := body.pop(f"{module}.weight", None)) is None:
        return
    embedding, vocab = contents.embedding, config.get("vocab_size")
    sizes = [*body[embedding].shape[:1]] if embedding else []
    least = min(sizes + ([vocab] if type(vocab) is int else []), default=4)
    # An embedding can have a few more rows than its head, for tokens that are never predicted.
    if head.shape[:1] >= ((least + 1) // 2,):
        contents.heads["lm_head"], contents.head_module = head, module
        return
    contents.heads["score"] = head
    if f"{module}.bias" in body:
        contents.heads["score_bias"] = body.pop(f"{module}.bias")


def _take_value_head(contents: Contents, config: Config, has_spec: bool) -> None:
    body, heads = contents.body, contents.heads
    modules = ["score", "v_head.summary"]
    if not (has_spec or heads or head_of_class(class_of(config)) == "sequence"):
        modules.append("classifier")
    for module in modules:
        if f"{module}.weight" in body and "score" not in heads:
            heads["score"] = body.pop(f"{module}.weight")
            contents.score_module = None if module == "v_head.summary" else module
            if f"{module}.bias" in body:
                heads["score_bias"] = body.pop(f"{module}.bias")
    if "reward_head.weight" in body:
        heads["reward"] = body.pop("reward_head.weight")


def _sort_megatron(catalogue: Catalogue, contents: Contents) -> None:
    for name, tensor in catalogue.tensors.items():
        if ".adapter." in name and (adapter := ADAPTER.fullmatch(name)):
            factor = ".".join(filter(None, (adapter["part"], adapter["factor"].split(".")[0])))
            contents.factors.setdefault(adapter["module"], {})[factor] = tensor
        else:
            contents.body[name] = tensor


def _sort_hf(catalogue: Catalogue, contents: Contents) -> None:
    adapters, wrapped = set(), set()
    for stored, tensor in catalogue.tensors.items():
        name = _OUTER.sub("", _WRAPPERS.sub("", stored))
        if name.rpartition(".")[2].startswith("_flat_param"):
            raise UnshardError(
                f"{stored} is one of FSDP's flat parameters, which record no names or shapes. "
                "Save with StateDictType.SHARDED_STATE_DICT."
            )
        if ".original_module." in name:
            continue
        if ".lora_" in name and (factor := _PEFT_FACTOR.fullmatch(name)):
            adapters.add(factor["adapter"])
            contents.factors.setdefault(factor["module"], {})[factor["factor"]] = tensor
            continue
        if _OTHER_ADAPTER.search(name):
            raise UnshardError(
                f"{stored} belongs to a kind of adapter that unshard does not apply, such as "
                "lora_bias or trainable tokens. Merge it with PEFT."
            )
        plain = _BASE_LAYER.sub("", _SAVED.sub("", name))
        if ".base_layer." in name:
            wrapped.add(plain.rpartition(".")[0])
        if ".modules_to_save." in name:
            contents.saved.add(plain)
        if contents.body.setdefault(plain, tensor) != tensor:
            raise UnshardError(f"two tensors would both be {plain}. Save only one of them.")
    if len(adapters) > 1:
        raise UnshardError(
            f"the checkpoint holds several adapters ({listing(sorted(map(str, adapters)))}), and "
            "does not say which are active. Save one of them with PEFT's save_pretrained."
        )
    if bare := sorted(wrapped - contents.factors.keys()):
        raise UnshardError(
            f"PEFT wraps {listing(bare, 2)}, but the checkpoint has no LoRA factors there: the "
            "adapter is of another kind, or was left out of the save. Merge it with PEFT."
        )
