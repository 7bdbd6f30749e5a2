"""`config.json`: reading the forms of transformers 4 and 5, and writing one that suits both."""

import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.converters.dtypes import DType
from unshard.converters.files.disk import read_json
from unshard.converters.problems import about

Config = dict[str, Any]
_HEAD_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel)$")
_SHARED_ROPE = "rope_theta", "partial_rotary_factor"


def read_config(path: Path) -> tuple[Path, Config]:
    """The folder of a config, given either, and what it says."""
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise UnshardError(f"{path} has no config.json. Give the model's Hugging Face folder.")
    raw = read_json(file)
    with about(file):
        return file.parent, normalised(raw)


def normalised(raw: Mapping[str, Any]) -> Config:
    """A copy in which RoPE's settings are also where transformers 4 looks for them."""
    config = deepcopy(dict(raw))
    classes = config.get("architectures")
    if classes is not None and not (
        isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    ):
        raise UnshardError("the config's `architectures` must be a list of names, or null.")
    if classes:
        # FSDP2 renames the class of the model that it wraps, and some trainers save that name.
        config["architectures"] = [name.removeprefix("FSDP") for name in classes]
    for name in ("rope_parameters", "rope_scaling", "id2label", "text_config"):
        if not isinstance(config.get(name), dict | None):
            raise UnshardError(f"the config's `{name}` must be an object, or null.")
    if type(config.get("tie_word_embeddings")) not in (bool, type(None)):
        raise UnshardError("the config's `tie_word_embeddings` must be true or false.")
    if config.get("text_config"):
        config["text_config"] = normalised(config["text_config"])
    new = config.get("rope_parameters")
    if not new or any(isinstance(value, dict) for value in new.values()):
        return config
    stated = {name: new[name] for name in _SHARED_ROPE if new.get(name) is not None}
    if scaling_of(new)["rope_type"] != "default" or config.get("rope_scaling"):
        stated["rope_scaling"] = {k: v for k, v in new.items() if k not in _SHARED_ROPE}
    for name, value in stated.items():
        old = config.get(name)
        if old is None:
            config[name] = value
        elif (scaling_of(old) != scaling_of(value)) if name == "rope_scaling" else old != value:
            raise UnshardError(
                f"the config's {name} is {old}, but its rope_parameters say {value}, so "
                "transformers 4 and 5 would run different models. Remove the wrong one."
            )
    return config


def class_of(config: Mapping[str, Any]) -> str:
    """The class that the config names; empty if none."""
    return str(next(iter(config.get("architectures") or ()), ""))


def scaling_of(rope: Mapping[str, Any] | None) -> Config:
    """RoPE scaling in one form, whichever way the config spells it."""
    rope = rope or {}
    rest = {k: v for k, v in rope.items() if k not in ("type", *_SHARED_ROPE)}
    return rest | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def is_tied(config: Config, spec: Spec | None) -> bool | None:
    """`None` if the config leaves it to a default that we do not know."""
    for level in (config, config.get("text_config") or {}, spec.defaults if spec else {}):
        if level.get("tie_word_embeddings") is not None:
            return bool(level["tie_word_embeddings"])
    return None


def set_tied(config: Config, tied: bool) -> None:
    config["tie_word_embeddings"] = tied
    if "tie_word_embeddings" in (config.get("text_config") or {}):
        config["text_config"]["tie_word_embeddings"] = tied


def set_head(config: Config, spec: Spec | None, head: HeadKind, labels: int) -> None:
    stated = class_of(config)
    if spec:
        config["model_type"] = config.get("model_type") or spec.hf_model_type
    if spec and (not stated or config["model_type"] == spec.hf_model_type):
        config["architectures"] = [spec.hf_class(head)]
    elif stated and (spec or head != "lm"):
        config["architectures"] = [_HEAD_ENDING.sub("", stated) + CLASS_ENDINGS[head]]
    if head != "lm":
        config.pop("num_labels", None)
        if len(config.get("id2label") or ()) != labels:
            config["id2label"] = {str(label): f"LABEL_{label}" for label in range(labels)}
            config.pop("label2id", None)
        if not config.get("label2id"):
            config["label2id"] = {str(n): i for i, n in enumerate(config["id2label"].values())}


def finish(config: Config, spec: Spec | None, dtype: DType | None) -> None:
    """Makes the config match the weights' dtype, and mean the same to both transformers."""
    parts = (part for part in config.values() if isinstance(part, dict) and "model_type" in part)
    for level in (config, *parts):
        level.pop("_name_or_path", None)
        if dtype and (level is config or "dtype" in level or "torch_dtype" in level):
            level["dtype"] = level["torch_dtype"] = dtype.name
    if spec is None:
        return
    for name, other in spec.synonyms.items():
        if config.get(name) is not None or config.get(other) is not None:
            config[name] = config[other] = spec.scope(config)[name]
    for name in ("head_dim", "num_key_value_heads"):
        if config.get(name, 0) is None and name in spec.values:
            config[name] = spec.scope(config)[name]
    if config.get("rope_theta") and not config.get("rope_parameters"):
        shared = {name: config[name] for name in _SHARED_ROPE if config.get(name) is not None}
        config["rope_parameters"] = scaling_of(config.get("rope_scaling")) | shared
    if config.get("rope_scaling", 0) is None:
        # In transformers 5 this is another name for rope_parameters, and null would erase them.
        del config["rope_scaling"]
