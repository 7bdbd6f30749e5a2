"""The public functions, which bind an architecture's name to a converter."""

from importlib import import_module
from typing import TYPE_CHECKING

from unshard.arch import UnknownArchitectureError, UnshardError

if TYPE_CHECKING:
    from unshard.converters.writers.report import Report
    from unshard.registry.api.average import average
    from unshard.registry.api.check_spec import check_spec
    from unshard.registry.api.convert import convert
    from unshard.registry.api.inspect import inspect
    from unshard.registry.api.live.deltas import WeightDeltas
    from unshard.registry.api.live.load import load_hf
    from unshard.registry.api.live.save import save_hf
    from unshard.registry.api.live.stream import TensorInfo, iter_hf_weights, list_hf_weights
    from unshard.registry.api.live.verl import get_weight_loader, get_weight_saver
    from unshard.registry.api.load_model import load_model, load_tokenizer
    from unshard.registry.api.open_checkpoint import open_checkpoint
    from unshard.registry.api.to_megatron import to_megatron
    from unshard.registry.api.verify import Verification, verify
    from unshard.registry.hooks import hookimpl
    from unshard.registry.lookup import get_spec
    from unshard.registry.spec_file import load_spec

__all__ = [
    "Report",
    "TensorInfo",
    "UnknownArchitectureError",
    "UnshardError",
    "Verification",
    "WeightDeltas",
    "average",
    "check_spec",
    "convert",
    "get_spec",
    "get_weight_loader",
    "get_weight_saver",
    "hookimpl",
    "inspect",
    "iter_hf_weights",
    "list_hf_weights",
    "load_hf",
    "load_model",
    "load_spec",
    "load_tokenizer",
    "open_checkpoint",
    "save_hf",
    "to_megatron",
    "verify",
]

_HOMES = {
    "Report": "converters.writers.report",
    "TensorInfo": "registry.api.live.stream",
    "Verification": "registry.api.verify",
    "WeightDeltas": "registry.api.live.deltas",
    "average": "registry.api.average",
    "check_spec": "registry.api.check_spec",
    "convert": "registry.api.convert",
    "get_spec": "registry.lookup",
    "get_weight_loader": "registry.api.live.verl",
    "get_weight_saver": "registry.api.live.verl",
    "hookimpl": "registry.hooks",
    "inspect": "registry.api.inspect",
    "iter_hf_weights": "registry.api.live.stream",
    "list_hf_weights": "registry.api.live.stream",
    "load_hf": "registry.api.live.load",
    "load_model": "registry.api.load_model",
    "load_spec": "registry.spec_file",
    "load_tokenizer": "registry.api.load_model",
    "open_checkpoint": "registry.api.open_checkpoint",
    "save_hf": "registry.api.live.save",
    "to_megatron": "registry.api.to_megatron",
    "verify": "registry.api.verify",
}

if not TYPE_CHECKING:  # Or type checkers would accept any name.

    def __getattr__(name: str) -> object:
        # A command should not wait for the modules of all the others.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"unshard.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
