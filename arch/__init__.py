"""The spec language. The built-in families are beside it, one module each."""

from unshard.arch.language.errors import UnknownArchitectureError, UnshardError
from unshard.arch.language.experts import Experts, InterleavedExperts
from unshard.arch.language.links import Link
from unshard.arch.language.rules import (
    Direct,
    Embedding,
    FusedQKV,
    GateUp,
    Head,
    Linear,
    Norm,
    Rule,
)
from unshard.arch.language.scope import Scope
from unshard.arch.language.spec import Spec

__all__ = [
    "Direct",
    "Embedding",
    "Experts",
    "FusedQKV",
    "GateUp",
    "Head",
    "InterleavedExperts",
    "Linear",
    "Link",
    "Norm",
    "Rule",
    "Scope",
    "Spec",
    "UnknownArchitectureError",
    "UnshardError",
]
