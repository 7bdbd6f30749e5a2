"""Building a Hugging Face model from what a checkpoint holds, and proving that it is whole.

    catalogues -> gather_sources -> Contents -> build_model -> HfModel -> in_output_form

All three steps work on metadata. Values are read only through `equal`, for a few comparisons
such as that of a tied head with its embedding.
"""

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import cache

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.tensor_names import class_tensors
from unshard.converters import lora
from unshard.converters.configs.hf_config import class_of, finished
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, gather, is_quantised
from unshard.converters.gather.hf_forms import choose_form
from unshard.converters.hf_model import HfModel, Origin
from unshard.converters.passes.assemble import assemble
from unshard.converters.passes.cast import cast_all
from unshard.converters.passes.choose_head import choose_head
from unshard.converters.passes.completeness import check_counts
from unshard.converters.passes.embedding_model import as_embedding_model
from unshard.converters.passes.fix_config import corrected_config
from unshard.converters.passes.gaps import gaps
from unshard.converters.passes.inner_model import WholeModel, trained_a_body
from unshard.converters.passes.norm_offsets import report_conventions
from unshard.converters.passes.tying import settle_tying, ties_head, without_copies
from unshard.converters.passes.weights_beside import with_weights_beside
from unshard.converters.passes.wrapper_prefix import without_wrapper_prefix
from unshard.converters.quant.dequantise import (
    decoded,
    holds_adapters,
    holds_codes,
    quantization_of,
)
from unshard.converters.request import Request
from unshard.converters.runs.local_paths import without_local_paths
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.storage.hf_files import ADAPTER_CONFIG, CONFIG
from unshard.converters.tensors.lazy import Equal, main_dtype, zeros

log = logging.getLogger(__name__)


def request_to_copy_quantised(
    catalogue: Catalogue, request: Request, findings: Findings
) -> Request | None:
    """Return a request to copy a quantised model by name, if it has the wanted form already.

    Quantising such a model again would only lose precision.
    """
    if not holds_codes(catalogue) or request.quantize not in ("keep", "config"):
        return None
    if holds_adapters(catalogue):
        return None  # Adapters merge only into plain weights.
    if quantization_of(request.config, request.config_folder) == catalogue.quantization:
        findings.assume(
            "The model stays quantised, so its tensors are copied by name, and nothing proves "
            "that all are there. `--quantize none` dequantises it."
        )
        return replace(request, spec=None, quantize="keep")
    if request.quantize == "keep":
        raise UnshardError(
            "the weights are quantised, and the given config's quantization_config is not theirs. "
            "Leave out --hf-config, or say with --quantize what to write."
        )
    return None


def gather_sources(
    checkpoint: Catalogue, base: Catalogue | None, request: Request, findings: Findings
) -> Contents:
    """Join the shards of a checkpoint and of its base model into whole tensors."""

    def gathered(catalogue: Catalogue) -> Contents:
        spec, config = request.spec, request.config
        return gather(
            catalogue, spec, config, findings, request.producer, request.hub_names, request.trainers
        )

    start = gathered(decoded(base, request)) if base else None
    if start and (start.factors or start.tokens):
        raise UnshardError(
            "the base has LoRA adapters of its own, which would not be applied. Convert it "
            "first, and give the result as --base."
        )
    checkpoint = without_wrapper_prefix(checkpoint, base, request, findings)
    whole = WholeModel(start) if start else None
    checkpoint = with_weights_beside(checkpoint, whole)
    checkpoint, moves = whole.holding(checkpoint) if whole else (checkpoint, {})
    contents = gathered(checkpoint)
    contents.base, contents.moves = start, moves
    contents.lacks_head = start is not None and trained_a_body(moves, request)
    if request.lora != "adapter":
        lora.merge_tokens(contents, request.lora_settings, ties_head(request.config, request.spec))
    if request.spec:
        _choose_hf_form(contents, request.spec, request)
    return contents


def _choose_hf_form(checkpoint: Contents, spec: Spec, request: Request) -> None:
    """Give the model the form of the checkpoint, its base, or the repository of its config."""
    listings = [source.body for source in checkpoint.with_base if not source.producer_spec]
    settings = checkpoint.catalogue.settings
    form = choose_form(spec, request.config, [*listings, request.names_beside_config], settings)
    for source in checkpoint.with_base:
        source.hf_form = form


def build_model(
    checkpoint: Contents, request: Request, equal: Equal, findings: Findings
) -> HfModel:
    """Return the model that a checkpoint holds, or its adapter if the request asks for that.

    Problems are raised. Mismatches and drops stay in `findings`, for the caller to refuse.
    """
    model = _assembled(checkpoint, request, equal, findings)
    settings, adapters, adapter = request.lora_settings, [], None
    with findings.problems.collecting():
        adapters = lora.find(model, checkpoint, settings, request.lora)
        adapted = len(adapters) + len(checkpoint.tokens)
        model = replace(model, origin=_origin(checkpoint, request, adapted))
        lora.check_base(adapters, model, checkpoint, settings, request.lora)
        if adapters and request.lora in ("adapter", "beside"):
            adapter = lora.exported(adapters, model, checkpoint, settings, request.lora)
    log.debug("The model has the %s head, and adapters on %d matrices.", model.head, len(adapters))

    if request.lora == "adapter":
        findings.problems.refuse()
        if adapter is None:
            raise UnshardError(
                "only the LoRA adapter was asked for, but the model has no adapters. Leave out "
                "--lora, or give the checkpoint that has them."
            )
        if request.qlora:
            raise UnshardError("--qlora rounds the base for a merge. Leave it out, or merge.")
        if not checkpoint.adapter_only:
            findings.changed("It holds only the adapter.")
        return adapter

    merging = adapters if request.lora == "merge" else []
    model = settle_tying(model, checkpoint, {each.name for each in merging}, settings, equal)
    model = without_copies(model, checkpoint, equal)
    model = as_embedding_model(model, checkpoint, request.config)
    findings.problems += gaps(model, checkpoint, request.syncs_weights)
    if not (model.spec or findings.problems):
        check_counts(model)
    findings.problems.refuse()
    if request.qlora or request.run_qlora or checkpoint.quant_states:
        from unshard.converters.quant.qlora import as_the_run_had_it  # Few conversions need it.

        model = as_the_run_had_it(model, checkpoint, adapters, request)
    if merging or checkpoint.tokens:
        findings.changed("The adapters are merged in.")
    return _in_layer_order(replace(lora.merged(merging, model, settings), adapter=adapter))


def in_output_form(model: HfModel, request: Request) -> HfModel:
    """Cast and quantise a model as the request asks, and make its config say so."""
    config_file = ADAPTER_CONFIG if model.is_adapter else CONFIG
    cast = replace(
        model,
        config=without_local_paths(model.config, config_file, model.findings),
        tensors=cast_all(model.tensors, model, request.dtype),
        value_head=cast_all(model.value_head, model, request.dtype),
        adapter=model.adapter and in_output_form(model.adapter, replace(request, quantize="keep")),
    )
    if model.is_adapter:
        if request.quantize not in ("keep", "none"):
            raise UnshardError("an adapter is not quantised. Leave out --quantize, or merge it.")
        return cast
    cast = replace(cast, config=finished(cast.config, model.spec, main_dtype(cast.tensors)))
    if request.quantize in ("keep", "none"):
        return cast
    from unshard.converters.quant.quantise import quantised  # Most conversions need none of it.

    return quantised(cast, request)


def _assembled(checkpoint: Contents, request: Request, equal: Equal, findings: Findings) -> HfModel:
    """Put the checkpoint's tensors, and its base's, under Hugging Face's names."""
    for source in checkpoint.with_base:
        findings.notes += source.catalogue.dequantised
    head, config, value_head = choose_head(checkpoint, request, equal, findings)
    # An adapter alone has no config to correct.
    corrections = Findings() if request.lora == "adapter" else findings
    config = corrected_config(config, checkpoint, request, corrections)
    model = assemble(checkpoint, request.spec, config, head, findings)
    findings.notes += checkpoint.catalogue.notes
    _report_left_out(checkpoint, equal, findings)
    stays_quantised = checkpoint.catalogue.quantization and is_quantised(checkpoint.body)
    if not (request.spec or stays_quantised):
        kept = "keep their names"
        if checkpoint.hf_names.known:
            tensors = None if "auto_map" in config else class_tensors(class_of(config), config)
            is_checked = tensors and tensors.is_exact
            kept = "have the Hub's names" if is_checked else "are taken to have transformers' names"
        findings.assume(
            f"{class_of(config) or config.get('model_type')} is not a registered architecture: "
            f"its tensors {kept}, and nothing proves that all are there."
        )
    if checkpoint.producer_spec and model.link_table:
        report_conventions(checkpoint.hf_tensors, model.link_table, equal, findings)
    replicas = [replica for each in checkpoint.with_base for replica in each.catalogue.replicas]
    return replace(model, value_head=value_head, replicas=tuple(replicas))


def _report_left_out(checkpoint: Contents, equal: Equal, findings: Findings) -> None:
    """Record the weights that the checkpoint holds and the model has no place for."""
    if others := checkpoint.catalogue.others:
        findings.drop(f"The save also holds {listing(others)}, which the output leaves out.")
    trained = [
        name
        for name, tensor in checkpoint.left_out.items()
        if equal(tensor, zeros(tensor.shape, tensor.dtype)) is False
    ]
    if trained:
        findings.drop(f"The run trained {listing(trained, 2)}, for which HF's model has no place.")


def _origin(checkpoint: Contents, request: Request, adapted: int) -> Origin:
    catalogue = checkpoint.catalogue
    dtypes = Counter(tensor.dtype.name for tensor in catalogue.tensors.values())
    return Origin(
        architecture=request.spec.name if request.spec else None,
        producers=checkpoint.producer_spec.producers if checkpoint.producer_spec else (),
        settings=catalogue.settings,
        parallel_sizes=catalogue.parallel_sizes,
        dtypes=dict(dtypes.most_common()),
        adapted=adapted,
        dequantised=tuple(n for each in checkpoint.with_base for n in each.catalogue.dequantised),
    )


def _in_layer_order(model: HfModel) -> HfModel:
    """Sort the tensors layer by layer, with the head last, so that the largest two lie apart."""

    @cache
    def padded(piece: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(6), piece)

    def order(name: str) -> tuple[bool, str]:
        return name == model.roles.get("lm_head"), ".".join(map(padded, name.split(".")))

    return replace(model, tensors={n: model.tensors[n] for n in sorted(model.tensors, key=order)})
