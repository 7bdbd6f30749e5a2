"""The public functions, which bind an architecture's name to a converter."""

from importlib import import_module
from typing import TYPE_CHECKING

from unshard.arch import UnknownArchitectureError, UnshardError

if TYPE_CHECKING:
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

_HOMES = {
    "Report": "converters.writers.report",
    "Verification": "registry.verifying",
    "check_spec": "registry.checking",
    "convert": "registry.converting",
    "get_spec": "registry.lookup",
    "get_weight_loader": "registry.live",
    "get_weight_saver": "registry.live",
    "hookimpl": "registry.hooks",
    "inspect": "registry.inspecting",
    "iter_hf_weights": "registry.live",
    "load_hf": "registry.live",
    "load_spec": "registry.spec_file",
    "save_hf": "registry.live",
    "to_megatron": "registry.reversing",
    "verify": "registry.verifying",
}

if not TYPE_CHECKING:  # Or type checkers would accept any name.

    def __getattr__(name: str) -> object:
        # A command should not wait for the modules of all the others.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"unshard.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
