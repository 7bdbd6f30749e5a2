"""Running a model in transformers: the one check that does not depend on unshard's own spec.

The model's weights are read as its modules use them, so a model of any size can be checked.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from math import isfinite, log
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import language_config
from unshard.converters.hf_model import HfModel
from unshard.converters.loading import pretrained
from unshard.converters.loading.description import description_of
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.reading.tensor_slice import TensorSlice, as_torch
from unshard.converters.reading.workers import Meter, Progress
from unshard.converters.storage.hf_files import is_tokenizer

TEXT = (
    "The river rose all night, and by morning the water had reached the old stone bridge. "
    "The people of the village carried their books and their bread up the hill, and waited "
    "there until the rain had stopped and the sun came out again."
)
MOST_TOKENS = 256
_GUESSING = 0.98
"""A loss of at least this share of the loss of guessing is no better than guessing."""
_NOISE = 1e-5
"""Outputs that are closer than this share of their largest value differ only by rounding."""


@dataclass
class LogitCheck:
    """What running a model in transformers showed."""

    problems: list[str] = field(default_factory=list)
    tokens: int = 0
    """How many tokens of the text were used."""
    loss: float | None = None
    """The model's loss on the text, in nats a token; `None` for a value or reward model."""
    chance_loss: float | None = None
    """The loss of guessing."""
    tokenized: bool = True
    """False if bytes stood in for tokens, for want of a tokenizer. The loss then says little."""
    max_abs_diff: float | None = None
    """The largest difference from the reference's logits."""
    first_differing_layer: str | None = None
    """The first module, the embedding or a layer, whose output differs from the reference's."""


class _Outputs(NamedTuple):
    logits: Any
    layers: dict[str, Any]
    """The output of the embedding and of each layer, in the order in which they ran."""


def check_logits(
    model: HfModel,
    reference: HfModel | None,
    *,
    text: str | None,
    atol: float,
    allow_guessing: bool,
    workers: int | None,
    progress: Progress | None,
) -> LogitCheck:
    """Run a model in float32 on a text, and judge its loss or compare it with a reference."""
    result, models = LogitCheck(), [model, reference] if reference else [model]
    meter = Meter(sum(each.size for each in models), progress)
    with pretrained.quiet_transformers("--logits"):
        import torch

        language = language_config(model.config)
        vocab = language.get("vocab_size") or 256
        longest = language.get("max_position_embeddings") or language.get("n_positions")
        text = TEXT if text is None else text[: 100 * MOST_TOKENS]
        ids = _token_ids(models, text)
        if ids and max(ids) >= vocab and not (reference or allow_guessing):
            result.problems.append(
                f"the tokenizer gives the id {max(ids)}, but the model has only {vocab} tokens, so "
                "the two do not belong together"
            )
        if not ids or max(ids) >= vocab:
            ids, result.tokenized = [byte % vocab for byte in text.encode()], False
        tokens = torch.tensor([ids[: min(longest or MOST_TOKENS, MOST_TOKENS)]])
        result.tokens = tokens.shape[1]
        got = _run(model, tokens, workers, meter, result.problems)
        if got is None:
            return result
        _measure_loss(got.logits, tokens, vocab, result)
        if reference is None:
            if result.tokenized and not allow_guessing:
                _judge_loss(result)
        elif wanted := _run(reference, tokens, workers, meter, result.problems):
            _compare(got, wanted, atol, result)
    return result


def _token_ids(models: list[HfModel], text: str) -> list[int]:
    """Tokenise the text with the first usable tokenizer. If there is none, return no ids."""
    from transformers import AutoTokenizer

    if len(text.split()) < 2 and len(text.strip()) < 8:
        raise UnshardError("the text is too short to measure a loss on. Give a few sentences.")
    for model in models:
        if any(map(is_tokenizer, model.side_files)):
            # transformers raises many kinds of error for a tokenizer that it cannot build.
            with description_of(model) as folder, suppress(Exception):
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                ids: list[int] = tokenizer(text)["input_ids"]
                if len(ids) > 1:
                    return ids
    return []


def _measure_loss(logits: Any, tokens: Any, vocab: int, result: LogitCheck) -> None:
    from torch.nn.functional import cross_entropy

    if not logits.isfinite().all():
        result.problems.append("the logits hold NaN or inf")
    elif logits.ndim == 3 and logits.shape[-1] >= vocab:
        result.loss = float(cross_entropy(logits[0, :-1], tokens[0, 1:]))
        result.chance_loss = log(vocab)


def _judge_loss(result: LogitCheck) -> None:
    if result.loss and result.chance_loss and result.loss >= _GUESSING * result.chance_loss:
        result.problems.append(
            "the model predicts the text no better than guessing does, so its weights, config and "
            "tokenizer may not belong together. If it was trained on another kind of text, give "
            "some with --text; if it is untrained, accept this with --allow-mismatch"
        )


def _compare(got: _Outputs, wanted: _Outputs, atol: float, result: LogitCheck) -> None:
    result.first_differing_layer = next(_differing_layers(got.layers, wanted.layers), None)
    if got.logits.shape != wanted.logits.shape:
        shapes = f"{list(got.logits.shape)}, not {list(wanted.logits.shape)}"
        result.problems.append(f"the logits are {shapes}")
        return
    gap = float((got.logits - wanted.logits).abs().max())
    result.max_abs_diff = gap if isfinite(gap) else None
    if not gap <= atol:
        layer = result.first_differing_layer
        where = f"first in {layer}" if layer else "only after the last layer"
        result.problems.append(
            f"the logits differ from the reference's by up to {gap:.3g}; the outputs differ {where}"
        )


def _differing_layers(got: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for (name, output), other in zip(got.items(), wanted.values()):
        if (
            output.shape != other.shape
            or not (output - other).abs().max() <= _NOISE * other.abs().max()
        ):
            yield name


def _run(
    model: HfModel, tokens: Any, workers: int | None, meter: Meter, problems: list[str]
) -> _Outputs | None:
    """Return a model's outputs, or add to `problems` why transformers cannot give them."""
    from unshard.converters.loading.deferred import ChangedInPlaceError

    kind, title = pretrained.class_for(model), model.origin.path
    try:
        with closing(ArrayReader(workers)) as reader:
            try:
                loaded, faults = _load(kind, model, reader, pretrained.loads_lazily())
                problems += pretrained.described_faults(faults, title)
                return _outputs(loaded, tokens, meter, model.size)
            except ChangedInPlaceError:
                loaded, faults = _load(kind, model, reader, defer=False)
                problems += set(pretrained.described_faults(faults, title)) - set(problems)
                return _outputs(loaded, tokens, meter, model.size)
    except UnshardError:
        raise
    except Exception as error:  # transformers raises many kinds for a model that it rejects.
        problems.append(f"transformers cannot run {title}: {' '.join(str(error).split())}")
        return None


def _load(
    kind: Any, model: HfModel, reader: ArrayReader, defer: bool
) -> tuple[Any, dict[str, list[str]]]:
    import torch

    from unshard.converters.loading.deferred import deferred, recording

    # In this form, transformers takes one expert at a time, and experts of any width.
    has_experts = hasattr(kind, "set_experts_implementation")
    keywords = {"experts_implementation": "eager"} if has_experts else {}
    state = {
        name: deferred(tensor, reader) if defer else TensorSlice(tensor, reader, as_torch("cpu"))
        for name, tensor in model.tensors.items()
    }
    with recording():
        return pretrained.from_pretrained(kind, model, state, torch.float32, **keywords)


def _outputs(loaded: Any, tokens: Any, meter: Meter, size: int) -> _Outputs:
    """Run a model, and keep the output of its embedding and of each of its layers."""
    import torch

    watched, layers = _layers_of(loaded), {}

    def keep(module: Any, _: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if torch.is_tensor(first) and watched[module] not in layers:
            layers[watched[module]] = first.clone()
            meter.add(size // len(watched))

    for module in watched:
        module.register_forward_hook(keep)
    with torch.no_grad():
        return _Outputs(loaded(input_ids=tokens).logits.float(), layers)


def _layers_of(loaded: Any) -> dict[Any, str]:
    """Name a model's embedding, and the members of its outermost lists of modules."""
    import torch

    found: dict[Any, str] = {}
    lists: list[str] = []
    for name, module in loaded.named_modules():
        if name.startswith(tuple(lists)):
            continue
        if isinstance(module, torch.nn.ModuleList):
            lists.append(f"{name}.")
            found |= {layer: f"{name}.{number}" for number, layer in enumerate(module)}
        elif isinstance(module, torch.nn.Embedding):
            found[module] = name
    return found
