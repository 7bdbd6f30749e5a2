"""Sources, plans, executors and writers. The names here are for plugins that read a new format."""

from unshard.converters.sources import Checkpoint
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.tensors.lazy import LazyTensor, concat

__all__ = ["Catalogue", "Checkpoint", "Hints", "LazyTensor", "concat"]
