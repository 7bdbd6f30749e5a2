"""Quantising a model's projections, and saying in its config which modules stay plain."""

from copy import deepcopy
from dataclasses import replace

from unshard.arch import InterleavedExperts, Link, Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.precision import is_projection
from unshard.converters.configs.hf_config import Config, class_of
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel
from unshard.converters.quant.dequantise import quantization_of
from unshard.converters.quant.fp8 import Fp8
from unshard.converters.quant.int4 import Int4
from unshard.converters.quant.known import BY_FLAG, scheme_of
from unshard.converters.quant.mxfp4 import Mxfp4
from unshard.converters.quant.scheme import Scheme
from unshard.converters.request import Request
from unshard.converters.tensors.dtypes import E8M0
from unshard.converters.tensors.lazy import LazyTensor

Tensors = dict[str, LazyTensor]
_SHOWN = 6


def quantised(model: HfModel, request: Request) -> HfModel:
    """Return the model with its projections quantised, and a config that says so."""
    findings, errors = model.findings, model.findings.rounding
    scheme = _scheme(request)
    chosen = _chosen(scheme, model, request.example)
    tensors: dict[str, LazyTensor] = {}
    for name, tensor in model.tensors.items():
        with findings.problems.noted():
            tensors |= scheme.encode(name, tensor, errors) if name in chosen else {name: tensor}
    del findings.problems[_SHOWN:]
    findings.problems.refuse()
    if isinstance(scheme, Fp8):
        _note_short_blocks(scheme, {name: model.tensors[name] for name in chosen}, findings)
    findings.changed(f"It is quantised to {scheme.title}.")
    stated = deepcopy(scheme.config(_plain_modules(model, chosen)))
    return replace(model, tensors=tensors, config=model.config | {"quantization_config": stated})


def _scheme(request: Request) -> Scheme:
    if request.quantize != "config":
        return BY_FLAG[request.quantize]()
    if not (stated := quantization_of(request.config)):
        raise UnshardError(
            "--quantize config follows the config's quantization_config, and it has none. Give "
            "the quantised model's config with --hf-config, or name the scheme."
        )
    scheme = scheme_of(stated)
    if isinstance(scheme, Fp8) and any(t.dtype == E8M0 for t in request.example.values()):
        return replace(scheme, scale_dtype=E8M0)
    return scheme


def _chosen(scheme: Scheme, model: HfModel, example: Tensors) -> set[str]:
    """`example` is a model that was published in this scheme. Where it has a tensor, it decides."""
    if model.spec is None:
        raise UnshardError(
            f"{class_of(model.config) or 'the model'} is not a registered architecture, so nothing "
            "says which of its matrices may be quantised. Give a --spec, or leave out --quantize."
        )
    links = _projections(model.spec, model.config, scheme)
    chosen = {
        name
        for name in links
        if not scheme.leaves(_module(name))
        and not scheme.leaves(_module(model.names.in_memory(name)))
    }
    if published := {name for name, _ in scheme.groups(example)}:
        chosen = {name for name in chosen if name not in example} | published
    chosen &= model.tensors.keys()
    if not chosen:
        raise UnshardError(
            f"{scheme.title} takes none of this model's matrices. Check the config's "
            "quantization_config, or leave out --quantize."
        )
    stacks = [name for name in chosen if len(model.tensors[name].shape) > 2]
    for_stacks = "mxfp4" if _interleaves(model.spec) else "fp8"
    if stacks and not isinstance(scheme, BY_FLAG[for_stacks]):
        raise UnshardError(
            f"{min(stacks)} is a stack of experts, which loaders do not take in {scheme.title}. "
            f"Use --quantize {for_stacks}."
        )
    return chosen


def _projections(spec: Spec, config: Config, scheme: Scheme) -> dict[str, Link]:
    """Of the language model, as no producer changes it. Towers stay plain."""
    links = spec.model_copy(update={"parts": ()}).links(config)
    found = {link.hf: link for link in links if is_projection(link)}
    experts = {name: link for name, link in found.items() if link.expert is not None}
    if isinstance(scheme, Mxfp4):
        if not _interleaves(spec):
            raise UnshardError(
                "loaders take MXFP4 only for interleaved experts, as GPT-OSS has them, and "
                f"{spec.name} has none. Use --quantize fp8 or int4."
            )
        return experts
    # Four bits are for routed experts, which are most of such a model.
    return experts if experts and isinstance(scheme, Int4) and not scheme.stated else found


def _interleaves(spec: Spec) -> bool:
    return any(isinstance(rule, InterleavedExperts) for rule in spec.language.layer)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _plain_modules(model: HfModel, chosen: set[str]) -> list[str]:
    """Under the Hub's names, and under those that transformers gives them in memory."""
    names = [n for n, tensor in model.tensors.items() if len(tensor.shape) > 1 and n not in chosen]
    # A tied head has no tensor, but it is still a module that loaders would quantise.
    names += filter(None, [model.roles.get("lm_head")])
    modules = {_module(form) for name in names for form in (name, model.names.in_memory(name))}
    packed = {_module(name) for name in chosen}
    # transformers takes a listed module's children for plain too.
    around = {module[:at] for module in packed for at, c in enumerate(module) if c == "."}
    return sorted(modules - packed - around - {""})


def _note_short_blocks(scheme: Fp8, chosen: Tensors, findings: Findings) -> None:
    ragged = [
        name
        for name, tensor in sorted(chosen.items())
        if any(size > n and size % n for size, n in zip(tensor.shape[-2:], scheme.block))
    ]
    if ragged:
        findings.notes.append(
            f"The last blocks of {listing(ragged, 1)} are short, as the format allows. "
            "transformers 5.27 misreads those when it dequantises, and vLLM refuses some."
        )
