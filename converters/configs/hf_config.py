"""Read `config.json` as transformers 4 or 5 wrote it, and write one that suits both.

No function here changes the config that it is given.
"""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, cast

from unshard.arch import Spec, UnshardError
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.arch.names import transformers
from unshard.converters.configs import rope
from unshard.converters.findings import about
from unshard.converters.storage.inputs import MOST_SETTINGS_ITEMS, read_json
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.dtypes import DType

Config = dict[str, Any]
_HEAD_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel)$")


def read_config(path: StoragePath) -> tuple[StoragePath, Config]:
    """Return a config's folder and its normalised fields. `path` is the file or its folder."""
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise UnshardError(f"{path} has no config.json. Give the model's Hugging Face folder.")
    raw = read_json(file, MOST_SETTINGS_ITEMS)
    with about(file):
        return file.parent, normalised(raw)


def levels(config: Config) -> Iterator[Config]:
    """Yield the config, and then the configs of the models inside it, such as towers."""
    yield config
    for name, inner in config.items():
        is_model = isinstance(inner, dict) and (name.endswith("_config") or "model_type" in inner)
        if is_model and name != "quantization_config":
            yield from levels(inner)


def normalised(raw: Mapping[str, Any]) -> Config:
    """Return a checked copy of a config that also has transformers 4's fields for RoPE."""
    config = deepcopy(dict(raw))
    classes = config.get("architectures")
    if classes is not None and not (
        isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    ):
        raise UnshardError("the config's `architectures` must be a list of names, or null.")
    if classes:
        # FSDP2 renames the class of the model that it wraps, and some trainers save that name.
        config["architectures"] = [name.removeprefix("FSDP") for name in classes]
    for level in levels(config):
        for name in ("rope_parameters", "rope_scaling", "id2label", "text_config"):
            if not isinstance(level.get(name), dict | None):
                raise UnshardError(f"the config's `{name}` must be an object, or null.")
        if type(level.get("tie_word_embeddings")) not in (bool, type(None)):
            raise UnshardError("the config's `tie_word_embeddings` must be true or false.")
        level |= rope.old_names(level)
    return config


def language_config(config: Mapping[str, Any], spec: Spec | None = None) -> Config:
    """Return the level of the config that describes the language model. It is not a copy.

    A spec says where that level is. Without a spec, transformers' usual names are tried.
    """
    if spec:
        return cast(Config, spec.language_config(config))
    for name in transformers.SUB_CONFIGS:
        if isinstance(config.get(name), dict):
            config = config[name]
    return cast(Config, config)


def with_language(config: Config, spec: Spec | None, **fields: Any) -> Config:
    """Return the config with these fields set for the language model, and in any outer copy."""
    config = deepcopy(config)
    language_config(config, spec).update(fields)
    return config | {name: value for name, value in fields.items() if name in config}


def class_of(config: Mapping[str, Any]) -> str:
    """Return the class that the config names, or an empty string."""
    return str(next(iter(config.get("architectures") or ()), ""))


def generates(config: Mapping[str, Any]) -> bool:
    """Return whether the config's class has a language head."""
    return class_of(config).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def head_of_class(name: str) -> HeadKind | None:
    """Return the kind of head that a class has, judged by the ending of the class's name."""
    endings = CLASS_ENDINGS.items()
    return next((head for head, end in endings if name.lower().endswith(end.lower())), None)


def is_tied(config: Config, spec: Spec | None) -> bool | None:
    """Return whether the head is tied to the embedding; `None` if an unknown default decides."""
    defaults = (spec.defaults, spec.language.defaults) if spec else ()
    for level in (config, language_config(config, spec), *defaults):
        if level.get("tie_word_embeddings") is not None:
            return bool(level["tie_word_embeddings"])
    return None


def with_tying(config: Config, spec: Spec | None, tied: bool) -> Config:
    """Return the config with `tie_word_embeddings` set at each level where a loader reads it."""
    inner = language_config(config, spec)
    # Untied, the inner config must say so too, or transformers 4 would use its default.
    if inner is not config and ("tie_word_embeddings" in inner or not tied):
        config = with_language(config, spec, tie_word_embeddings=tied)
    return config | {"tie_word_embeddings": tied}


def with_head(config: Config, spec: Spec | None, head: HeadKind, labels: int) -> Config:
    """Return the config with the class that has this head, and with a classifier's labels."""
    config, stated = dict(config), class_of(config)
    if spec:
        config["model_type"] = config.get("model_type") or spec.hf_model_type
    if spec and (not stated or config["model_type"] == spec.hf_model_type):
        config["architectures"] = [spec.hf_class(head)]
    elif stated and (head != "lm" or (spec and not generates(config))):
        config["architectures"] = [_HEAD_ENDING.sub("", stated) + CLASS_ENDINGS[head]]
    if head != "lm":
        config.pop("num_labels", None)
        if len(config.get("id2label") or ()) != labels:
            config["id2label"] = {str(label): f"LABEL_{label}" for label in range(labels)}
            config.pop("label2id", None)
        if not config.get("label2id"):
            config["label2id"] = {str(n): i for i, n in enumerate(config["id2label"].values())}
    return config


def finished(config: Config, spec: Spec | None, dtype: DType | None) -> Config:
    """Return the config to write: it has the weights' dtype, and suits transformers 4 and 5."""
    config = deepcopy(config)
    for level in levels(config):
        level.pop("_name_or_path", None)
        if dtype and (level is config or "dtype" in level or "torch_dtype" in level):
            level["dtype"] = level["torch_dtype"] = dtype.name
    if spec is None:
        return config
    language, scope = language_config(config, spec), spec.scope(config)
    for name, other in spec.language.synonyms.items():
        if language.get(name) is not None or language.get(other) is not None:
            language[name] = language[other] = scope[name]
    for name in ("head_dim", "num_key_value_heads"):
        if language.get(name, 0) is None and name in spec.language.values:
            language[name] = scope.at(layer=0)[name]
    if "rope_theta" in spec.language.settings:
        language |= rope.new_names(language)
    if language.get("rope_scaling", 0) is None:
        # In transformers 5 this is another name for rope_parameters, and null would erase them.
        del language["rope_scaling"]
    return config


def with_floats(config: Config) -> Any:
    """Return a copy with floats in place of transformers' JSON for them, such as for infinity."""

    def decoded(fields: dict[str, Any]) -> Any:
        return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields

    return json.loads(json.dumps(config), object_hook=decoded)
