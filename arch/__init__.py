"""The language in which model families are described.

A `Spec` says which Megatron tensor is which Hugging Face tensor. The built-in specs are in
`families/`, with one file for each lineage.
"""

from unshard.arch.errors import UnknownArchitectureError, UnshardError
from unshard.arch.language.experts import Experts, InterleavedExperts, StackedExperts
from unshard.arch.language.fused import Fused, FusedQKV, GateUp, Module
from unshard.arch.language.links import Cut, Link
from unshard.arch.language.parts import Naming, Part
from unshard.arch.language.pieces import Blocks, Joined
from unshard.arch.language.rules import Direct, Embedding, Head, Linear, Norm, Rule, Unused
from unshard.arch.language.scope import Scope
from unshard.arch.language.spec import Spec
from unshard.arch.language.stack import Stack
from unshard.arch.names.rewrites import Rewrite
from unshard.arch.names.trainer_names import TrainerNames

__all__ = [
    "Blocks",
    "Cut",
    "Direct",
    "Embedding",
    "Experts",
    "Fused",
    "FusedQKV",
    "GateUp",
    "Head",
    "InterleavedExperts",
    "Joined",
    "Linear",
    "Link",
    "Module",
    "Naming",
    "Norm",
    "Part",
    "Rewrite",
    "Rule",
    "Scope",
    "Spec",
    "Stack",
    "StackedExperts",
    "TrainerNames",
    "UnknownArchitectureError",
    "UnshardError",
    "Unused",
]
