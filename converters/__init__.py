"""The engine: it reads checkpoints, builds a lazy Hugging Face model, and writes that model.

The names that are exported here are for plugins that read a new checkpoint format.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unshard.converters.sources.catalogue import Catalogue, Hints
    from unshard.converters.sources.checkpoint import Checkpoint
    from unshard.converters.tensors.lazy import LazyTensor, concat

__all__ = ["Catalogue", "Checkpoint", "Hints", "LazyTensor", "concat"]

_MODULES = {
    "Catalogue": "sources.catalogue",
    "Checkpoint": "sources.checkpoint",
    "Hints": "sources.catalogue",
    "LazyTensor": "tensors.lazy",
    "concat": "tensors.lazy",
}

if not TYPE_CHECKING:  # Otherwise type checkers would accept any name.

    def __getattr__(name: str) -> object:
        # `unshard --help` imports the options from this package, and must not wait for numpy.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
