"""Correct the config's vocabulary, MTP layers and quantisation to those of the stored weights."""

import fnmatch
from copy import deepcopy
from itertools import count
from math import gcd

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.megatron.modules import MTP, MTP_LAYER
from unshard.arch.names.transformers import MTP_COUNTS, MTP_NAME
from unshard.converters.configs.hf_config import Config, language_config, levels, with_language
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import Contents, is_quantised
from unshard.converters.request import Request
from unshard.converters.runs.token_ids import stated_ids

_MOST_PADDING = 8192  # Megatron pads to a multiple of 128 x TP.


def corrected_config(
    config: Config, checkpoint: Contents, request: Request, findings: Findings
) -> Config:
    """Return a copy of the config that describes the weights which the checkpoint holds."""
    sources, config = checkpoint.with_base, deepcopy(config)
    _correct_mtp(config, request.spec, sources, findings)
    packed = any(is_quantised(source.body) for source in sources)
    for level in levels(config):
        if not packed and level.pop("quantization_config", None) and request.quantize == "keep":
            findings.notes.append(
                "The config promised quantised weights and their scales (FP8 or other), which the "
                "output does not hold: quantization_config is removed. `--quantize config` would "
                "write them."
            )
    if request.spec:
        _switch_off_absent_parts(config, request.spec, sources, findings)
    return _with_vocabulary(config, sources, request, findings)


def _switch_off_absent_parts(
    config: Config, spec: Spec, sources: list[Contents], findings: Findings
) -> None:
    """Switch off a part that was not saved, to which transformers would give random weights."""
    switch, names = spec.hf_only_switch, [name for source in sources for name in source.body]
    held = any(fnmatch.filter(names, glob) for glob in spec.hf_only)
    if switch and not held and spec.own_scope(config)[switch]:
        config[switch] = False
        findings.notes.append(
            f"The checkpoint has no {listing(spec.hf_only)}, so {switch} is now false. To keep "
            "them, give the original model with --base."
        )


def _correct_mtp(
    config: Config, spec: Spec | None, sources: list[Contents], findings: Findings
) -> None:
    """Set the config's count of multi-token-prediction layers to the number that is stored."""
    counts = {name: level for level in levels(config) for name in MTP_COUNTS if level.get(name)}
    names = {name for source in sources for name in source.body}
    if spec and spec.language.mtp:
        held = max(_mtp_layers(spec, config, source) for source in sources)
        counts = {spec.language.mtp_count: language_config(config, spec)} | counts
        text, layers = language_config(config, spec), spec.scope(config)["num_hidden_layers"]
        for name in spec.language.mtp_lists:
            if isinstance(text.get(name), list):
                text[name] = text[name][: layers + held]
    elif any(map(MTP_NAME.search, names)):
        return
    else:
        held = 0
    for field, level in counts.items():
        if (promised := level.get(field) or 0) != held:
            for each in (level, *(other for other in levels(config) if other.get(field))):
                each[field] = held
            findings.notes.append(
                f"The config promised {promised} MTP layers and the checkpoint holds {held}: "
                f"{field} is now {held}."
            )


def _mtp_layers(spec: Spec, config: Config, source: Contents) -> int:
    """Count a source's multi-token-prediction layers."""
    if source.producer_spec:
        return source.producer_spec.spec.mtp_layers(source.producer_spec.config)
    seen: set[str] = set()
    for depth in count():
        try:
            links = linking.sample(
                spec, with_language(config, spec, **{spec.language.mtp_count: depth + 1})
            )
        except UnshardError:  # The config lacks what such layers are built from.
            break
        own = {
            k.hf
            for k in links
            if k.layer and k.layer.stack.endswith(MTP) and MTP_LAYER not in k.megatron
        }
        if (own - seen).isdisjoint(source.body):
            break
        seen |= own
    return depth


def _with_vocabulary(
    config: Config, sources: list[Contents], request: Request, findings: Findings
) -> Config:
    """Return the config with a vocab_size that fits the embedding and the tokenizer."""
    kept = language_config(config, request.spec).get("vocab_size")
    for source in sources:
        embedding = source.body.get(source.heads.names.get("embedding", ""))
        if type(kept) is not int or not embedding or len(embedding.shape) != 2:
            continue
        rows, head = embedding.shape[0], source.heads.chosen.get("lm_head", embedding)
        if source.producer_spec:
            kept = _unpadded(rows, kept, source, request, findings)
        elif rows > kept and head.shape[:1] == (rows,):
            findings.notes.append(
                f"The config's vocab_size was {kept}, but the embedding has {rows} rows, as after "
                f"adding tokens: vocab_size is now {rows}."
            )
            kept = rows
        elif rows < kept and head.shape[:1] == (rows,):
            kept = _shrunk(rows, kept, source, request, findings)
        if (request.tokens or 0) > max(kept, rows):
            _report_surplus_tokens(kept, request, findings)
            if any(pad >= kept for pad in stated_ids(config, "pad_token_id")):
                # transformers cannot build an embedding whose pad token has no row.
                config = with_language(config, request.spec, pad_token_id=None)
        return with_language(config, request.spec, vocab_size=kept)
    return config


def _report_surplus_tokens(rows: int, request: Request, findings: Findings) -> None:
    """Record ids that have no row. Some models were published with a few such ids, never used."""
    if request.added_tokens:
        findings.mismatch(
            f"the run added tokens, so that its tokenizer has {request.tokens} ids, but the "
            f"embedding has only {rows} rows (the run may not have saved the embedding, or the "
            "base may be another)",
            "vocab_size",
        )
    elif request.tokens != rows + 1:
        findings.notes.append(
            f"The tokenizer has {request.tokens} ids, but the model's vocabulary only {rows}."
        )


def _shrunk(rows: int, kept: int, source: Contents, request: Request, findings: Findings) -> int:
    """Return the vocab_size for an embedding that has fewer rows than the config says.

    Resizing an embedding to its tokenizer drops the padding that some models are published with.
    """
    if rows >= request.tokens if request.tokens else source.adapter_only:
        findings.notes.append(
            f"The config's vocab_size was {kept}, but the embedding has {rows} rows, as after "
            f"resizing it to the tokenizer: vocab_size is now {rows}."
        )
        return rows
    if not request.spec and source.hf_names.known:  # A spec refuses the embedding by its shape.
        text = f"the config's vocab_size is {kept}, but the embedding has only {rows} rows"
        findings.mismatch(text, "vocab_size")
    return kept


def _unpadded(rows: int, kept: int, source: Contents, request: Request, findings: Findings) -> int:
    """Return how many of a Megatron embedding's rows are tokens, and not padding."""
    tokens, run = request.tokens or 0, source.catalogue.settings
    if not request.vocab_known:
        known = f" Its tokenizer has {tokens} ids." if tokens else ""
        findings.notes.append(
            f"The run has no vocab_size, so the vocabulary stays padded to {rows}.{known}"
        )
        return rows
    if kept < tokens <= rows:
        findings.notes.append(
            f"The config's vocab_size was {kept}, but the tokenizer has {tokens} ids, and the "
            f"embedding has rows for them: vocab_size is now {tokens}."
        )
        kept = tokens
    text = f"the config's vocab_size is {kept}, but the embedding has {rows} rows"
    if rows - kept >= _MOST_PADDING:
        findings.mismatch(text, "vocab_size")
    trained = run.get("vocab_size")
    is_padding = trained <= kept if type(trained) is int else _pads_to(kept, rows, source)
    if rows > kept and not is_padding:
        findings.drop(
            f"Rows {kept} to {rows - 1} of the embedding are left out: {text}, which is more "
            "than the run's padding explains. If it added tokens, give their vocab_size."
        )
    return kept


def _pads_to(tokens: int, rows: int, source: Contents) -> bool:
    """Return whether Megatron would pad this many tokens to this many rows."""
    run = source.catalogue.settings
    tp = run.get("tensor_model_parallel_size") or source.catalogue.parallel_sizes.get("tp", 1)
    # Without a record, the multiple may have been the largest power of two that divides the rows.
    multiple = run.get("make_vocab_size_divisible_by") or gcd(rows, 1 << 32)
    return isinstance(multiple, int) and isinstance(tp, int) and rows - tokens < multiple * tp
