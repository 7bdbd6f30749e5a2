"""Making the plan of one conversion, and proving it before a byte is written."""

import re
from dataclasses import replace

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.converters import lora
from unshard.converters.configs.hf_config import class_of, finished
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, Stored, gather, is_quantised
from unshard.converters.hf_model import Model
from unshard.converters.passes.cast import cast_all, main_dtype
from unshard.converters.passes.choose_head import with_one_head
from unshard.converters.passes.completeness import check_counts
from unshard.converters.passes.fix_config import described
from unshard.converters.passes.shared import without_copies
from unshard.converters.passes.tying import tied
from unshard.converters.passes.with_base import assemble, gaps
from unshard.converters.plan import Output, Plan
from unshard.converters.quant.dequantise import decoded, holds_codes, quantization_of
from unshard.converters.quant.operations import RoundingErrors
from unshard.converters.request import Equal, Request
from unshard.converters.tensors.computed import Shift, shifted
from unshard.converters.tensors.lazy import zeros


def make_plan(
    own: Stored, base: Stored | None, request: Request, equal: Equal, findings: Findings
) -> Plan:
    """Refuses if there are problems, which are then in `findings` too."""
    request.lora_settings.refuse_other_methods()
    reading_notes: list[str] = []
    if _stays_quantised(own, request):
        findings.assume(
            "It stays quantised, so its tensors are copied by name, and nothing proves that all "
            "are there. `--quantize none` dequantises it."
        )
        request = replace(request, spec=None, quantize="keep")
    else:
        own = decoded(own, request.stored_as[0], reading_notes)
    if base:
        base = decoded(base, request.stored_as[1], reading_notes)
    findings.notes += reading_notes
    sources = [
        gather(s, request.spec, request.config, findings, request.producer, request.hub_names)
        for s in filter(None, (own, base))
    ]
    model = _read(sources, request, equal, findings)
    adapters, adapter, whole, errors = [], None, None, RoundingErrors()
    with findings.problems.noted():
        adapters = lora.find(model, request.lora_settings, request.lora)
        if adapters and request.lora in ("adapter", "beside"):
            tensors, config = lora.exported(
                adapters, model, request.lora_settings, request.lora, findings
            )
            adapter = Output(cast_all(tensors, model, request.dtype, findings), config)
    if request.lora != "adapter":
        merging = adapters if request.lora == "merge" else []
        model = tied(model, {x.name for x in merging}, request.lora_settings, equal, findings)
        model = without_copies(model, equal)
        findings.problems += gaps(model)
        if not (model.spec or findings.problems):
            check_counts(model, findings)
        findings.problems.refuse()
        whole = _output(lora.merged(merging, model, request.lora_settings), request, findings)
        if request.quantize not in ("keep", "none"):
            from unshard.converters.quant.quantise import quantised

            whole = quantised(whole, model, request, errors, findings)
    elif request.quantize != "keep":
        findings.problems.append("an adapter is not quantised. Leave out --quantize, or merge it.")
    findings.problems.refuse()
    if adapters and request.lora == "merge":
        findings.lose("The adapters are merged in.", asked=True)
    elif adapters and request.lora == "adapter" and not model.own.adapter_only:
        findings.lose("It holds only the adapter.", asked=True)
    replicas = tuple(replica for source in sources for replica in source.catalogue.replicas)
    return Plan(
        source=model,
        model=whole,
        adapter=adapter,
        adapters=len(adapters),
        replicas=replicas,
        reading_notes=tuple(reading_notes),
        errors=errors,
    )


def _stays_quantised(own: Stored, request: Request) -> bool:
    """Quantising again what is in the wanted form already would only lose precision."""
    stated = request.stored_as[0]
    if not holds_codes(own, stated) or request.quantize not in ("keep", "config"):
        return False
    if quantization_of(request.config) == stated:
        return True
    if request.quantize == "keep":
        raise UnshardError(
            "the weights are quantised, and the given config's quantization_config is not theirs. "
            "Leave out --hf-config, or say with --quantize what to write."
        )
    return False


def _read(sources: list[Contents], request: Request, equal: Equal, findings: Findings) -> Model:
    if any(base.factors for base in sources[1:]):
        raise UnshardError(
            "the base has LoRA adapters of its own, which would not be applied. Convert it "
            "first, and give the result as --base."
        )
    head, headed, config = with_one_head(sources, request, equal, findings)
    # An adapter alone has no config to correct.
    config = described(
        config, headed, request, Findings() if request.lora == "adapter" else findings
    )
    model = assemble(headed, request.spec, config, head, findings)
    own = sources[0]
    findings.notes += own.catalogue.notes
    unused = [n for n, t in own.left_out.items() if not equal(t, zeros(t.shape, t.dtype))]
    if own.catalogue.others:
        findings.lose(f"Left out, as not the model's: {listing(own.catalogue.others)}.")
    if unused:
        findings.lose(f"The run trained {listing(unused, 2)}, for which HF's model has no place.")
    if not (request.spec or (request.stored_as[0] and is_quantised(own.body))):
        kept = "have the Hub's names" if own.hub.known else "keep their names"
        name = class_of(config) or config.get("model_type")
        findings.assume(
            f"{name} is not a registered architecture: its tensors {kept}, and nothing proves that "
            "all are there."
        )
    if own.layout and model.link_table:
        _report_conventions(model, equal, findings)
    return model


def _report_conventions(model: Model, equal: Equal, findings: Findings) -> None:
    assert model.link_table is not None
    if model.link_table.reorders_rotary:
        findings.notes.append(
            "The run's rotary_interleaved is not HF's, so Q and K rows are put in HF's order."
        )
    stores = {t: t.pieces[0].store for t in model.from_own.values() if t.pieces}
    shifts = {tensor: store for tensor, store in stores.items() if isinstance(store, Shift)}
    if not shifts:
        return
    names, first = listing((s.name for s in shifts.values()), 1), next(iter(shifts.values()))
    centred, plain = "zero-centred", "plain scales"
    ours, theirs = (centred, plain) if first.by > 0 else (plain, centred)
    text = f"The run's norms are {ours} and HF's {theirs}, so {first.by:+g} is added to {names}."
    if model.own.settings.get(ZERO_CENTERED) is None:
        findings.assume(f"{text} The run does not record {ZERO_CENTERED}; that is the family's.")
    else:
        findings.notes.append(text)
    if not all(equal(shifted(s.name, t, -s.by), s.source) for t, s in shifts.items()):
        findings.lose("The zero-centred norms are rounded.", asked=True)


def _output(model: Model, request: Request, findings: Findings) -> Output:
    def order(name: str) -> tuple[bool, str]:
        """Layer by layer, and the head last, so that the two largest tensors are far apart."""
        return name == model.roles.get("lm_head"), re.sub(r"\d+", lambda n: n[0].zfill(6), name)

    model = replace(model, tensors={n: model.tensors[n] for n in sorted(model.tensors, key=order)})
    tensors = cast_all(model.tensors, model, request.dtype, findings)
    return Output(tensors, finished(model.config, model.spec, main_dtype(tensors)))
