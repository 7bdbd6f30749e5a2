"""The tensors that each of transformers' generating classes loads, under the Hub's names.

`tensor_names.json` is derived by `tools/dev/derive_tensor_names.py`. It groups a class's names by
how they start, leaves out a final `weight`, and puts `?` after a tensor that some configs lack.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from unshard.arch.names import transformers

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_LEGACY = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
"""transformers still loads these endings, which older checkpoints have."""


class ClassTensors(NamedTuple):
    """The patterns of a class's tensors."""

    required: frozenset[str]
    """The class has these tensors under every config that was tried."""
    known: frozenset[str]
    """The class has these tensors under some config."""
    has_usual_parts: bool
    """Whether the config's towers and language model are of the types that the patterns are for."""


def pattern_of(name: str) -> str:
    """Return a tensor's name with `#` for each number.

    >>> pattern_of("model.layers.3.mlp.experts.12.w1.weight")
    'model.layers.#.mlp.experts.#.w1.weight'
    """
    for old, new in _LEGACY.items():
        if name.endswith(old):
            name = name.removesuffix(old) + new
    return _NUMBER.sub("#", name)


def model_types(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the `model_type` of each model inside a config, by its path."""
    found = {}
    for name, inner in config.items():
        if isinstance(inner, dict):
            if inner.get("model_type"):
                found[name] = str(inner["model_type"])
            found |= {f"{name}.{path}": kind for path, kind in model_types(inner).items()}
    return found


def class_tensors(name: str, config: Mapping[str, Any]) -> ClassTensors | None:
    """Return the tensors of a class, or of the generating class that has a classifier's body."""
    entry = _data().get(transformers.generating_class(name, config.get("model_type")))
    if entry is None:
        return None
    groups = entry["tensors"].items()
    short = (start + rest for start, rests in groups for rest in rests.split())
    names = [re.sub(r"\.(\??)$", r".weight\1", name) for name in short]
    return ClassTensors(
        required=frozenset(name for name in names if not name.endswith("?")),
        known=frozenset(name.removesuffix("?") for name in names),
        has_usual_parts=model_types(config).items() <= entry["parts"].items(),
    )


@cache
def _data() -> dict[str | None, Any]:
    return dict(json.loads(files(__package__).joinpath("tensor_names.json").read_bytes()))
