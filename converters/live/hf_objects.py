"""Read the objects of transformers and PEFT that training code has, as plain data and files."""

import json
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.names.transformers import MTP_COUNTS
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    finished,
    head_of_class,
    normalised,
    read_config,
    with_floats,
    with_language,
)
from unshard.converters.findings import Mismatch
from unshard.converters.runs.token_ids import stated_ids
from unshard.converters.storage.paths import place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.record import FREE_FIELDS

_NOT_COMPARED = re.compile(
    "|".join(
        [
            *FREE_FIELDS,
            # These steer only training, generating or loading.
            r"_.*|output_.*|.*(dropout|pdrop|layerdrop|drop_path|jitter|loss).*|.*_token_ids?",
            r"initializer_.*|return_dict|auto_map|problem_type|num_labels|chunk_size_feed_forward",
            r".*_implementation|gradient_checkpointing|distributed_config|max_position_embeddings",
            # The tensors decide these, and the config that is written is corrected.
            r"architectures|vocab_size|tie_word_embeddings|quantization_config",
            *MTP_COUNTS,
        ]
    )
)


def config_dict(config: Any) -> Config:
    """Return the fields of a transformers config, of a mapping, or of the config in a folder."""
    if isinstance(config, str | PathLike):
        return read_config(place(config))[1]
    if hasattr(config, "to_json_string"):
        text = config.to_json_string()
    elif isinstance(config, Mapping) or hasattr(config, "__dict__"):
        fields = dict(config) if isinstance(config, Mapping) else vars(config)
        text = json.dumps(fields, default=lambda value: str(value).removeprefix("torch."))
    else:
        raise UnshardError("the config must be a transformers config, a dict or a folder.")
    return dict(json.loads(text))


def config_folder(config: Any) -> StoragePath | None:
    """Return the folder that a config came from, where its tokenizer and remote code are."""
    if isinstance(config, str | PathLike):
        return read_config(place(config))[0]
    origin = getattr(config, "_name_or_path", None)
    return Path(origin) if origin and (Path(origin) / "config.json").is_file() else None


def check_tokenizer(tokenizer: Any) -> None:
    """Refuse a tokenizer that `save_tokenizer` could not write."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise UnshardError("the tokenizer must be a transformers tokenizer or processor.")


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Write the files of a transformers tokenizer or processor."""
    check_tokenizer(tokenizer)
    tokenizer.save_pretrained(str(folder))


def _pretrained(model: Any) -> Any:
    """Return the transformers model inside any wrappers, or `None` if there is none."""
    for module in model.modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            return module
    return None


def own_config(model: Any) -> Config:
    """Return the config that a transformers model runs with, naming the model's real class."""
    if (inner := _pretrained(model)) is None:
        return {}
    # FSDP2 and training scripts make subclasses, which no loader knows.
    packages = "transformers.models.", "transformers_modules."
    names = [kind.__name__ for kind in type(inner).__mro__ if kind.__module__.startswith(packages)]
    classes = [name for name in names[:1] if not name.endswith("PreTrainedModel")]
    return normalised(config_dict(inner.config) | {"architectures": classes or None})


def with_own_pad_token(config: Config, own: Config) -> Config:
    """Return the config with a sequence classifier's own pad token, which says where it scores."""
    pad = stated_ids(own, "pad_token_id")
    if head_of_class(class_of(own)) != "sequence" or not pad:
        return config
    return with_language(config, None, pad_token_id=pad[0])


def config_disagreements(model: Any, config: Config, spec: Spec | None) -> Iterator[Mismatch]:
    """Yield each field in which a config differs from the one that a transformers model has."""
    if (inner := _pretrained(model)) is None:
        return
    own = own_config(model)
    if config.get("model_type") not in (None, own.get("model_type")):
        yield from _differences({"model_type": config["model_type"]}, own, "")
    elif any(_differences(config, own, "")) or own.keys() - config.keys():
        # The config's class fills in its defaults, and reads the forms of older releases.
        given, running = (
            type(inner.config).from_dict(with_floats(finished(fields, spec, None))).to_dict()
            for fields in (config, own)
        )
        yield from _differences(given, running, "")


def _differences(given: Config, running: Config, prefix: str) -> Iterator[Mismatch]:
    for name in filter(running.__contains__, given):
        a, b = given[name], running[name]
        if _NOT_COMPARED.fullmatch(str(name)):
            continue
        if isinstance(a, dict) and isinstance(b, dict):
            yield from _differences(a, b, f"{prefix}{name}.")
        elif a != b and (a or b):
            is_scaling = "rope" in prefix + str(name) and name != "rope_theta"
            text = f"the config's {prefix}{name} is {a!r}, but the model's own is {b!r}"
            yield Mismatch(text, "rope_scaling" if is_scaling else name)


def active_adapters(model: Any) -> tuple[list[str], dict[str, Any]]:
    """Return the names of a model's active PEFT adapters, and the first one's settings."""
    configs = next((m.peft_config for m in model.modules() if hasattr(m, "peft_config")), None)
    layers = (m for m in model.modules() if hasattr(type(m), "get_base_layer"))
    # A layer of trainable tokens names no adapter while its own is inactive.
    active = next((list(layer.active_adapters) for layer in layers if layer.active_adapters), [])
    if not (configs and active):
        return [], {}
    fields = json.loads(json.dumps(configs[active[0]].to_dict(), default=_as_json))
    # Each layer's own scale is used, in which PEFT has applied the pattern already.
    return active, fields | {"alpha_pattern": {}}


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
