"""Find a model's language head and value heads among its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from unshard.arch.names.adapters import REWARD_HEAD, VALUE_HEADS
from unshard.arch.names.transformers import EMBEDDINGS, HEADS, OLDER_SCORE, USUAL_HEAD
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    generates,
    head_of_class,
    language_config,
)
from unshard.converters.gather.cuts import is_value_head
from unshard.converters.tensors.lazy import LazyTensor, Tensors

_FEWEST_TOKENS = 4
"""Where nothing shows the vocabulary's size, only a head with a single row is a value head."""


@dataclass
class Heads:
    """The heads that one source holds. A source may hold several, of which a model has one."""

    tensors: Tensors = field(default_factory=dict)
    """The tensors by role: `lm_head`, `score`, `score_bias` and `reward`."""
    names: dict[str, str] = field(default_factory=dict)
    """The source's name for each role, and for the `embedding`."""
    chosen: Tensors = field(default_factory=dict)
    """The tensors that go into the model, by role. `choose_head` fills this."""

    def take(self, role: str, name: str, body: Tensors) -> None:
        """Move the tensor `name` out of `body`, if it is there, and give it this role."""
        if name in body:
            self.tensors[role], self.names[role] = body.pop(name), name


def take_heads(body: Tensors, known: Mapping[str, str], config: Config, has_spec: bool) -> Heads:
    """Move the heads out of `body`, and return them.

    `known` may give the names of the `embedding` and the `lm_head`. Otherwise the usual names of
    transformers are tried.
    """
    heads, stated = Heads(), class_of(config)
    lm_head = known.get("lm_head") or _usual_head(body)
    if embedding := known.get("embedding") or _usual_embedding(body, body.get(lm_head)):
        heads.names["embedding"] = embedding
    # Another kind of class may mean something else by these names.
    if stated and not (has_spec or head_of_class(stated) or generates(config)):
        return heads
    heads.names["lm_head"] = lm_head
    if lm_head in body and _has_few_rows(body[lm_head], body.get(embedding or ""), config):
        _take_score(heads, lm_head.removesuffix(".weight"), body)
    heads.take("lm_head", lm_head, body)
    modules = list(VALUE_HEADS)
    if not heads.tensors and head_of_class(stated) != "sequence":
        modules.append(OLDER_SCORE)
    for module in modules:
        if "score" not in heads.tensors:
            _take_score(heads, module, body)
    heads.take("reward", REWARD_HEAD, body)
    return heads


def _take_score(heads: Heads, module: str, body: Tensors) -> None:
    if f"{module}.weight" in body:
        heads.take("score", f"{module}.weight", body)
        heads.take("score_bias", f"{module}.bias", body)


def _has_few_rows(head: LazyTensor, embedding: LazyTensor | None, config: Config) -> bool:
    """Return whether the tensor under the language head's name is too small to be that head."""
    sizes = list(embedding.shape[:1]) if embedding else []
    if type(vocab_size := language_config(config).get("vocab_size")) is int:
        sizes.append(vocab_size)
    return is_value_head(head.shape[0] if head.shape else 0, min(sizes, default=_FEWEST_TOKENS))


def _usual_head(body: Tensors) -> str:
    found = [name for name in body if _module_of_weight(name) in HEADS]
    return found[0] if len(found) == 1 else USUAL_HEAD


def _usual_embedding(body: Tensors, head: LazyTensor | None) -> str | None:
    """Return the name of the token embedding. Among several, it is the one shaped like the head."""
    names = [name for module in EMBEDDINGS for name in body if _module_of_weight(name) == module]
    fitting = (name for name in names if head and body[name].shape == head.shape)
    return next(fitting, names[0] if names else None)


def _module_of_weight(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2] if name.endswith(".weight") else ""
