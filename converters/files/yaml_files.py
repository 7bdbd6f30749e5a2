"""Read YAML as plain data. PyYAML is slow to import, so import this module only to use it."""

import re
from typing import Any

import yaml

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import read_bytes
from unshard.converters.storage.protocol import StoragePath

MOST_YAML_BYTES = 256 << 10
_MOST_MERGED = 100_000


class _InertLoader(yaml.SafeLoader):
    """A loader that reads any value under an unknown tag, such as a Python object, as `None`."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Each line of `<<: [*a, *a]` doubles a mapping.
        super().flatten_mapping(node)
        if len(node.value) > _MOST_MERGED:
            raise ValueError(f"a mapping has over {_MOST_MERGED:,} keys, the limit")


_InertLoader.add_multi_constructor("", lambda loader, tag, node: None)
# PyYAML reads `1e-5` as text; OmegaConf, which trainers use, reads a number.
_InertLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
)
_InertLoader.yaml_constructors = {
    **yaml.SafeLoader.yaml_constructors,
    "tag:yaml.org,2002:python/tuple": yaml.SafeLoader.construct_yaml_seq,
}


def read_yaml(path: StoragePath) -> dict[str, Any]:
    """Return the mapping in a YAML file."""
    text = read_bytes(path, most=MOST_YAML_BYTES)
    try:
        value = yaml.load(text, _InertLoader)
    except Exception as error:  # A bad value under a known tag can raise nearly anything.
        fault = " ".join(str(error).split())
        raise UnshardError(f"{path}: this is not valid YAML ({fault}). Repair it.") from None
    if not isinstance(value, dict):
        raise UnshardError(f"{path}: this is not a YAML mapping. Repair it.")
    return value


def read_word(path: StoragePath) -> str:
    """Return the one word in a small file such as a run's tracker, in whatever encoding."""
    try:
        return str(yaml.load(read_bytes(path, most=1024), yaml.BaseLoader) or "")
    except yaml.YAMLError:
        raise UnshardError(
            f"{path}: this is not the name or number of a save. Repair it."
        ) from None
