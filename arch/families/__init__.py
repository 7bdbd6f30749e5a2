"""The built-in families. Each file holds a lineage, and lists its specs in `FAMILIES`."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from unshard.arch.language.spec import Spec


def built_in(likely: str = "") -> Iterator[Spec]:
    """A file loads only when it is reached, and those whose names start like `likely` are first."""

    def unlikeness(file: str) -> int:
        stem = file.replace("_", "")
        return -sum(likely.startswith(stem[: end + 1]) for end in range(len(stem)))

    files = sorted(module.name for module in pkgutil.iter_modules(__path__))
    for file in sorted(files, key=unlikeness):
        yield from _lineage(file)


@cache
def _lineage(file: str) -> list[Spec]:
    return list(getattr(import_module(f"{__name__}.{file}"), "FAMILIES", ()))
