"""Comparing two Hugging Face configs by their meaning."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from unshard.converters.configs.hf_config import Config
from unshard.converters.configs.rope import scaling_of

BOOKKEEPING = "transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"
"""The fields that say how a model was saved, and nothing about what it computes."""


class FieldDifference(NamedTuple):
    """A field that two configs disagree on. A field of an inner config has a dotted name."""

    name: str
    first: object
    second: object


def differences(
    first: Config,
    second: Config,
    defaults: Mapping[str, Any],
    ignored: Collection[str],
    same_writer: bool,
) -> Iterator[FieldDifference]:
    """Yield the fields of `second`, and of `defaults`, that `first` gives another value.

    Unless both configs have the `same_writer`, one may omit a field whose default is not known.
    """
    for key in sorted({*second, *defaults, "rope_scaling"} - {*ignored}):
        a, b = (config.get(key, defaults.get(key)) for config in (first, second))
        unknown = not (key in first and key in second) and None in (a, b)
        if unknown and not same_writer and not key.startswith("rope"):
            continue
        if key == "rope_scaling":
            a, b = scaling_of(a), scaling_of(b)
        elif key == "rope_parameters" and second.get("rope_theta") and "rope_theta" in (b or ()):
            continue  # Its contents are compared under their older names.
        if isinstance(a, dict) and isinstance(b, dict) and key.endswith("_config"):
            for inner in differences(a, b, {}, ignored, same_writer):
                yield inner._replace(name=f"{key}.{inner.name}")
        elif a != b and (a or b):
            yield FieldDifference(key, a, b)
