"""Finding a model's heads among its tensors."""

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


@dataclass
class Heads:
    tensors: Tensors = field(default_factory=dict)
    """By role: `lm_head`, `score`, `score_bias` and `reward`."""
    names: dict[str, str] = field(default_factory=dict)
    """What the source calls those, and the `embedding`."""
    chosen: Tensors = field(default_factory=dict)
    """The tensors that go into the model, by role. `choose_head` fills this."""

    def take(self, role: str, name: str, body: Tensors) -> None:
        if name in body:
            self.tensors[role], self.names[role] = body.pop(name), name


def take_heads(body: Tensors, known: Mapping[str, str], config: Config, has_spec: bool) -> Heads:
    """Takes them out of `body`. `known` may name the embedding and the language head."""
    heads, stated = Heads(), class_of(config)
    language = known.get("lm_head") or _usual_head(body)
    if embedding := known.get("embedding") or _usual_embedding(body, body.get(language)):
        heads.names["embedding"] = embedding
    # Another kind of class may mean something else by these names.
    if stated and not (has_spec or head_of_class(stated) or generates(config)):
        return heads
    heads.names["lm_head"] = language
    if (head := body.get(language)) and _scores(head, body.get(embedding or ""), config):
        _take_score(heads, language.removesuffix(".weight"), body)
    heads.take("lm_head", language, body)
    older = () if heads.tensors or head_of_class(stated) == "sequence" else (OLDER_SCORE,)
    for module in (*VALUE_HEADS, *older):
        if "score" not in heads.tensors:
            _take_score(heads, module, body)
    heads.take("reward", REWARD_HEAD, body)
    return heads


def _take_score(heads: Heads, module: str, body: Tensors) -> None:
    if f"{module}.weight" in body:
        heads.take("score", f"{module}.weight", body)
        heads.take("score_bias", f"{module}.bias", body)


def _scores(head: LazyTensor, embedding: LazyTensor | None, config: Config) -> bool:
    vocab = language_config(config, None).get("vocab_size")
    sizes = [*(embedding.shape[:1] if embedding else ()), *([vocab] if type(vocab) is int else ())]
    return is_value_head((head.shape or (0,))[0], min(sizes, default=4))


def _usual_head(body: Tensors) -> str:
    found = [name for name in body if _module(name) in HEADS]
    return found[0] if len(found) == 1 else USUAL_HEAD


def _usual_embedding(body: Tensors, head: LazyTensor | None) -> str | None:
    """Among several, the one that fits the head."""
    names = [name for module in EMBEDDINGS for name in body if _module(name) == module]
    fitting = (name for name in names if head and body[name].shape == head.shape)
    return next(fitting, names[0] if names else None)


def _module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2] if name.endswith(".weight") else ""
