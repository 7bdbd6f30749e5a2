"""The built-in families. Each file holds one lineage, and lists its specs in `FAMILIES`."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from unshard.arch.language.spec import Spec


def built_in(likely: str = "") -> Iterator[Spec]:
    """Yield the built-in specs, importing each file only when it is reached.

    Files whose names start like `likely` come first, so a look-up rarely imports them all.
    """

    def unlikeness(file: str) -> int:
        stem = file.replace("_", "")
        return -sum(likely.startswith(stem[: end + 1]) for end in range(len(stem)))

    files = sorted(module.name for module in pkgutil.iter_modules(__path__))
    for file in sorted(files, key=unlikeness):
        yield from _lineage(file)


@cache
def _lineage(file: str) -> list[Spec]:
    """Return the specs of one file."""
    return list(getattr(import_module(f"{__name__}.{file}"), "FAMILIES", ()))
