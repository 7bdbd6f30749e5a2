"""Reading a quantised model as the plain model that it stands for."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.adapters import QUANT_STATE, factor_of
from unshard.converters.configs.hf_config import Config, levels
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.quant.scheme import Scheme, Stated
from unshard.converters.request import Request
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.storage.inputs import read_json
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Tensors

log = logging.getLogger(__name__)
_MODELOPT_FILE = "hf_quant_config.json"


def quantization_of(config: Config, folder: StoragePath | None = None) -> Stated:
    """Return the `quantization_config` at any level of a config, or an empty one.

    Older releases of ModelOpt leave the config alone, and write a file beside it in `folder`.
    """
    found = (level.get("quantization_config") for level in levels(config))
    stated: object = next(filter(None, found), {})
    if not isinstance(stated, dict):
        raise UnshardError("the config's `quantization_config` must be an object, or null.")
    if not stated.get("quant_method") and folder and (folder / _MODELOPT_FILE).is_file():
        return {"quant_method": "modelopt", **read_json(folder / _MODELOPT_FILE)}
    return stated


def holds_codes(catalogue: Catalogue) -> bool:
    """Return whether a source's tensors are quantised, and its config says how."""
    stated = bool(catalogue.quantization)
    return stated and catalogue.naming == "hf" and is_quantised(catalogue.tensors)


def holds_bitsandbytes(catalogue: Catalogue) -> bool:
    """Return whether a source has bitsandbytes' codes with their scales, which need no config."""
    suspects = (name for name in catalogue.tensors if name.endswith((".absmax", ".SCB")))
    states = filter(None, map(QUANT_STATE.fullmatch, suspects))
    return any(f"{state['module']}.weight" in catalogue.tensors for state in states)


def holds_adapters(catalogue: Catalogue) -> bool:
    """Return whether a source has PEFT's LoRA factors."""
    return any(factor_of(name, megatron=False) for name in catalogue.tensors)


def _is_qlora(catalogue: Catalogue) -> bool:
    """Return whether a source is a QLoRA run's, whose base replaces codes that have no scales."""
    return catalogue.quantization.get("quant_method") == "bitsandbytes" and holds_adapters(
        catalogue
    )


def decoded(catalogue: Catalogue, request: Request) -> Catalogue:
    """Return a catalogue with plain tensors in place of any quantised ones."""
    if holds_bitsandbytes(catalogue):
        catalogue = replace(catalogue, quantization={"quant_method": "bitsandbytes"})
    elif not holds_codes(catalogue) or _is_qlora(catalogue):
        return catalogue
    stated = catalogue.quantization
    plain, note = decoded_tensors(catalogue.tensors, stated, request.config, request.schemes)
    return replace(catalogue, tensors=plain, dequantised=[note])


def decoded_tensors(
    stored: Tensors, stated: Stated, config: Config, plugins: Sequence[type[Scheme]]
) -> tuple[Tensors, str]:
    """Return a quantised model's plain tensors, and a sentence that says what was decoded."""
    from unshard.converters.quant.known import reader_of  # Most models need no scheme.

    scheme = reader_of(stated, plugins)(stated, config)
    log.debug("The weights are in %s, which %s reads.", scheme, type(scheme).__name__)
    plain = scheme.decoded(stored)
    if left := [name for name, tensor in plain.items() if is_quantised({name: tensor})]:
        raise UnshardError(
            f"{listing(left, 2)} is quantised ({plain[left[0]].dtype}), but not in the config's "
            f"{scheme}. Use the unquantised model."
        )
    made = [name for name, _ in scheme.groups(stored)]
    dtypes = " and ".join(sorted({plain[name].dtype.name for name in made}))
    return plain, f"{len(made)} quantised tensors are dequantised from {scheme} to {dtypes}."
