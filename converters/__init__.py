"""Sources, plans, executors and writers. The names here are for plugins that read a new format."""

from unshard.converters.catalogue import Catalogue, Hints
from unshard.converters.sources import Checkpoint
from unshard.converters.tensors import LazyTensor, concat

__all__ = ["Catalogue", "Checkpoint", "Hints", "LazyTensor", "concat"]
