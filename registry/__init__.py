"""The public functions, which bind an architecture's name to a converter."""

from unshard.arch import UnknownArchitectureError, UnshardError
from unshard.converters.writers.report import Report
from unshard.registry.checking import check_spec
from unshard.registry.converting import convert
from unshard.registry.hooks import hookimpl
from unshard.registry.inspecting import inspect
from unshard.registry.live import (
    get_weight_loader,
    get_weight_saver,
    iter_hf_weights,
    load_hf,
    save_hf,
)
from unshard.registry.lookup import get_spec
from unshard.registry.reversing import to_megatron
from unshard.registry.spec_file import load_spec
from unshard.registry.verifying import Verification, verify

__all__ = [
    "Report",
    "UnknownArchitectureError",
    "UnshardError",
    "Verification",
    "check_spec",
    "convert",
    "get_spec",
    "get_weight_loader",
    "get_weight_saver",
    "hookimpl",
    "inspect",
    "iter_hf_weights",
    "load_hf",
    "load_spec",
    "save_hf",
    "to_megatron",
    "verify",
]
