"""Quantising a model's matrices, and making its config say so."""

import logging
from copy import deepcopy
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import Config, finished, levels
from unshard.converters.gather.gatherer import is_quantised
from unshard.converters.hf_model import HfModel
from unshard.converters.passes.cast import exact_tensors
from unshard.converters.quant.choose import choose
from unshard.converters.quant.dequantise import quantization_of
from unshard.converters.quant.known import presets, reader_of
from unshard.converters.quant.plain_modules import plain_entries
from unshard.converters.quant.scheme import Scheme
from unshard.converters.request import Request
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.lazy import Tensors, main_dtype

log = logging.getLogger(__name__)
_MOST_PROBLEMS = 6


def quantised(model: HfModel, request: Request) -> HfModel:
    """Return the model with its projections quantised, and a config that says so."""
    findings, scheme = model.findings, _scheme(request)
    if scheme.published and request.dtype is None:
        model = _in_published_dtypes(model, scheme.published)
    plain, matrices = choose(scheme, model, request)
    log.debug("%d of the %d tensors are quantised to %s.", len(matrices), len(plain), scheme)
    tensors: Tensors = {}
    for name, tensor in plain.items():
        with findings.problems.collecting():
            tensors |= scheme.encode(matrices[name]) if name in matrices else {name: tensor}
    findings.problems[:] = list(dict.fromkeys(findings.problems))[:_MOST_PROBLEMS]
    findings.problems.refuse()
    findings.notes += scheme.remarks(matrices)
    findings.changed(f"It is quantised to {scheme}.")
    entries = plain_entries(scheme, model, plain, matrices)
    return replace(model, tensors=tensors, config=_described(model, request, scheme, entries))


def _scheme(request: Request) -> Scheme:
    if request.quantize != "config":
        kind = next(kind for name, kind in presets(request.schemes) if name == request.quantize)
        return kind(kind.presets[request.quantize], request.config)
    if not (stated := quantization_of(request.config, request.config_folder)):
        raise UnshardError(
            "--quantize config follows the config's quantization_config, and it has none. Give "
            "the quantised model's folder with --hf-config, or name the scheme."
        )
    published = request.example if is_quantised(request.example) else {}
    return reader_of(stated, request.schemes)(stated, request.config, published)


def _in_published_dtypes(model: HfModel, published: Tensors) -> HfModel:
    """Give each tensor that stays plain the dtype that it was published in.

    A router's bias and the like are only ever widened, since rounding them changes the model.
    """
    tensors, exact = dict(model.tensors), exact_tensors(model.tensors, model)
    kept = {name: t for name, t in published.items() if name in tensors and t.dtype.castable}
    for name, like in kept.items():
        own = tensors[name].dtype
        if own.castable and (like.dtype.holds(own) or name not in exact):
            if not like.dtype.holds(own):
                model.findings.changed("It is cast to the dtypes of the published model.")
            tensors[name] = cast(name, tensors[name], like.dtype)
    config = finished(model.config, model.spec, main_dtype({name: tensors[name] for name in kept}))
    return replace(model, tensors=tensors, config=config)


def _described(model: HfModel, request: Request, scheme: Scheme, entries: list[str]) -> Config:
    """Return the model's config with a `quantization_config` whose lists have these entries."""
    stated = deepcopy(dict(scheme.stated))
    for name in scheme.lists:  # Loaders read different lists, so each list has every entry.
        stated[name] = list(dict.fromkeys([*(stated.get(name) or ()), *entries]))
    config = deepcopy(model.config) | scheme.config_fields()
    # A published multimodal model may have it only in the config of its language model.
    inner = [
        own
        for own, given in zip(levels(config), levels(request.config))
        if request.quantize == "config" and given.get("quantization_config")
    ]
    for level in inner or [config]:
        level["quantization_config"] = stated
    return config
