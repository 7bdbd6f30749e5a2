"""The tensors that transformers' generating classes and classifiers load, under the Hub's names.

`tensor_names.json` is derived by `tools/dev/derive_tensor_names.py`. It groups a class's names by
how they start, leaves out a final `weight`, and puts `?` after a tensor that some configs lack.
"""

import json
import re
from collections.abc import Collection, Mapping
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
    is_exact: bool
    """Whether every sound folder fits the patterns. It may not if its towers are of other types."""
    body: str
    """The start of the body's names in memory, such as `bert.`. It is empty if there is none."""
    plain: frozenset[str]
    """The matrices that stay as they are when transformers quantises with bitsandbytes."""
    conv1d: frozenset[str]
    """The matrices of Conv1D modules, which are stored as `[in, out]`."""

    def loaded_as(self, names: Collection[str]) -> dict[str, str]:
        """Map stored names to the class's. A model published without its head lacks `body`."""
        is_bare = not any(name.startswith(self.body) for name in names)
        return {
            name: self.body + name
            if is_bare and pattern_of(self.body + name) in self.known
            else name
            for name in names
        }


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
    """Return the tensors of a class. Of a classifier that transformers lacks, return the body's."""
    data = _data()
    entry = data.get(name) or data.get(
        transformers.generating_class(name, config.get("model_type"))
    )
    if entry is None:
        return None
    groups = entry["tensors"].items()
    short = (start + rest for start, rests in groups for rest in rests.split())
    names = [re.sub(r"\.(\??)$", r".weight\1", each) for each in short]
    if name and name not in data and not entry["parts"]:
        names = [each for each in names if each.startswith(entry["body"])]
    return ClassTensors(
        required=frozenset(each for each in names if not each.endswith("?")),
        known=frozenset(each.removesuffix("?") for each in names),
        is_exact=entry["hubs_names"] and model_types(config).items() <= entry["parts"].items(),
        body=entry["body"],
        plain=frozenset(f"{module}.weight" for module in entry["plain"].split()),
        conv1d=frozenset(f"{module}.weight" for module in entry["conv1d"].split()),
    )


def classes_of(model_type: object) -> list[str]:
    """Return the classes whose tensors are known, among those of one `model_type`."""
    return [str(name) for name, entry in _data().items() if entry["model_type"] == model_type]


@cache
def _data() -> dict[str | None, Any]:
    return dict(json.loads(files(__package__).joinpath("tensor_names.json").read_bytes()))
