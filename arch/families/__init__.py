"""The built-in families. Each file holds a lineage, and lists its specs in `FAMILIES`."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from unshard.arch.language.spec import Spec


def built_in(likely: str = "") -> Iterator[Spec]:
    """A file loads only when it is reached, and any that `likely` starts with come first."""
    files = [module.name for module in pkgutil.iter_modules(__path__)]
    for file in sorted(
        files, key=lambda file: (not likely.startswith(file.replace("_", "")), file)
    ):
        yield from _lineage(file)


@cache
def _lineage(file: str) -> list[Spec]:
    specs = getattr(import_module(f"{__name__}.{file}"), "FAMILIES", ())
    return [spec.model_copy(update={"exhaustive": True}) for spec in specs]
