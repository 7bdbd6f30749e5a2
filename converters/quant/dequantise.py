"""Reading a quantised model as the plain one that it stands for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.configs.hf_config import Config, levels
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import LazyTensor

Stated = Mapping[str, Any]


def quantization_of(config: Config) -> Stated:
    """The `quantization_config`, at whatever level; empty if there is none."""
    found = (level.get("quantization_config") for level in levels(config))
    stated: object = next(filter(None, found), {})
    if not isinstance(stated, dict):
        raise UnshardError("the config's `quantization_config` must be an object, or null.")
    return stated


def holds_codes(catalogue: Catalogue) -> bool:
    """Tell whether a source's tensors are quantised, as its config says."""
    stated = bool(catalogue.quantization)
    return stated and catalogue.naming == "hf" and is_quantised(catalogue.tensors)


def decoded(catalogue: Catalogue) -> Catalogue:
    """Return a catalogue with plain tensors in place of any quantised ones."""
    if not holds_codes(catalogue):
        return catalogue
    plain, note = decoded_tensors(catalogue.tensors, catalogue.quantization)
    return replace(catalogue, tensors=plain, dequantised=[note])


def decoded_tensors(
    stored: dict[str, LazyTensor], stated: Stated
) -> tuple[dict[str, LazyTensor], str]:
    """The plain tensors, and a note that says so."""
    from unshard.converters.quant.known import scheme_of

    scheme = scheme_of(stated)
    plain = scheme.decoded(stored)
    if left := [name for name, tensor in plain.items() if is_quantised({name: tensor})]:
        raise UnshardError(
            f"{listing(left, 2)} is quantised ({plain[left[0]].dtype}), but not in the config's "
            f"{scheme.title}. Use the unquantised model."
        )
    made = [name for name, _ in scheme.groups(stored)]
    dtypes = " and ".join(sorted({plain[name].dtype.name for name in made}))
    return plain, f"{len(made)} quantised tensors are dequantised from {scheme.title} to {dtypes}."
