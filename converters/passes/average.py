"""The weighted average of several saves of one model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unshard.arch.errors import listing
from unshard.converters.configs.differences import BOOKKEEPING, differences
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel, Share
from unshard.converters.runs.same_tokenizer import tokenizer_difference
from unshard.converters.storage.hf_files import is_tokenizer
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import Equal, Tensors
from unshard.converters.tensors.mean import Mean

_SHOWN = 6


def averaged(
    models: Sequence[HfModel], weights: Sequence[float], equal: Equal, findings: Findings
) -> HfModel:
    """Return the average of plain models. It has the config and the side files of the last one."""
    *earlier, last = models
    with_tokenizer = [model for model in models if any(map(is_tokenizer, model.side_files))]
    for model in models:
        findings.include(model.findings)
    for model in earlier:
        for text in _config_differences(model, last):
            findings.mismatch(text)
        findings.problems += list(_tensor_differences(model, last, equal))[:_SHOWN]
    for model in with_tokenizer[:-1]:
        other = with_tokenizer[-1]
        if name := tokenizer_difference(model.side_files, other.side_files):
            findings.mismatch(
                f"the tokenizers of {model.origin.path} and {other.origin.path} differ in {name}"
            )
    findings.refuse()
    findings.changed(f"It is the average of {len(models)} saves.")
    origins = [model.origin for model in models]
    shares = (f"{o.path} ({weight / sum(weights):.3g})" for o, weight in zip(origins, weights))
    findings.notes.append(f"The saves and their weights are {listing(shares, 20)}.")
    origin = replace(
        last.origin,
        format="average",
        adapted=max(each.adapted for each in origins),
        shares=tuple(Share(o.format, o.iteration, weight) for o, weight in zip(origins, weights)),
        inputs=tuple(path for each in origins for path in each.inputs),
        versions={path: found for each in origins for path, found in each.versions.items()},
    )
    described = with_tokenizer[-1] if with_tokenizer else last
    return replace(
        last,
        tensors=_means([model.tensors for model in models], weights),
        value_head=_means([model.value_head for model in models], weights),
        side_files={**described.side_files, **last.side_files},
        replicas=(),
        origin=origin,
        findings=findings,
    )


def _means(sets: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    """Average the floating-point tensors, in their own type, or in fp32 if their types differ."""
    means = dict(sets[-1])
    for name, tensor in sets[-1].items():
        if tensor.dtype.castable:
            first, *others = (tensors[name] for tensors in sets)
            alike = all(other.dtype == first.dtype for other in others)
            mean = Mean(name, first, tuple(others), tuple(weights))
            means[name] = mean.tensor(first.dtype if alike else FLOAT32)
    return means


def _config_differences(model: HfModel, last: HfModel) -> Iterator[str]:
    defaults = last.spec.defaults if last.spec else {}
    for name, a, b in differences(model.config, last.config, defaults, BOOKKEEPING, False):
        yield f"{model.origin.path} has {name} = {a!r}, but {last.origin.path} has {b!r}"


def _tensor_differences(model: HfModel, last: HfModel, equal: Equal) -> Iterator[str]:
    ours, theirs = model.all_tensors, last.all_tensors
    both, way_out = f"{model.origin.path} and {last.origin.path}", "Give saves of one model."
    if odd := sorted(ours.keys() ^ theirs.keys()):
        yield f"only one of {both} has {listing(odd, 4)}. {way_out}"
        return
    for name, tensor in ours.items():
        other = theirs[name]
        if tensor.shape != other.shape:
            yield f"{name} is {list(tensor.shape)} and {list(other.shape)} in {both}. {way_out}"
        elif not (tensor.dtype.castable and other.dtype.castable) and not equal(tensor, other):
            yield (
                f"{name} holds {other.dtype} values, which cannot be averaged, and they differ "
                f"between {both}. {way_out}"
            )
