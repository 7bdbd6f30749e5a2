"""Make the token ids in the config and the generation config agree with the tokenizer.

transformers' Trainer does this in memory when a run starts. A save without a config, such as an
adapter's, then records the new ids nowhere but in its tokenizer.
"""

from collections.abc import Iterator, Sequence

from unshard.arch import Spec
from unshard.converters.configs.hf_config import Config, class_of, language_config, with_language
from unshard.converters.findings import Findings
from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.tokenizer import Tokenizer
from unshard.converters.storage.hf_files import GENERATION_CONFIG

_BOS, _EOS, _PAD = "bos_token_id", "eos_token_id", "pad_token_id"


def ids_in(value: object) -> list[int]:
    """Return the ids in a field that may hold one id, a list of them, or null."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]


def stated_ids(config: Config, field: str) -> list[int]:
    """Return the ids in a field of the config, or else in that of its language model."""
    return ids_in(config.get(field)) or ids_in(language_config(config).get(field))


def stop_tokens(config: Config, files: FileSet) -> list[int]:
    """Return the ids at which `generate` stops."""
    return ids_in(files.fields(GENERATION_CONFIG).get(_EOS)) or stated_ids(config, _EOS)


def add_stop_tokens(
    config: Config, files: FileSet, tokenizer: Tokenizer, more: Sequence[int], findings: Findings
) -> None:
    """Make generation stop at the tokenizer's end token and at `more`, as well as where it did."""
    stops = stop_tokens(config, files)
    end = ids_in(tokenizer.special_ids().get(_EOS))
    if not ((end or more) and _generates_text(config, stops)):
        return
    end = [number for number in end if number not in stops]
    wanted = list(dict.fromkeys([*end, *stops, *more]))
    in_effect = ids_in(files.fields(GENERATION_CONFIG).get(_EOS))
    if wanted == (in_effect if GENERATION_CONFIG in files else stops):
        return
    if GENERATION_CONFIG not in files:
        known = {field: stated_ids(config, field) for field in (_BOS, _PAD)}
        files.update(GENERATION_CONFIG, **{field: ids[0] for field, ids in known.items() if ids})
    files.update(GENERATION_CONFIG, **{_EOS: wanted})
    texts = {number: text for text, number in tokenizer.added.items()}
    named = ", ".join(f"{texts[n]} ({n})" if n in texts else str(n) for n in wanted)
    findings.notes.append(f"Generation now stops at the run's end tokens: {named}.")


def _generates_text(config: Config, stops: Sequence[int]) -> bool:
    """Tell a language model from one whose tokenizer is only for its input, as in music."""
    name = class_of(config)
    return (
        not name
        or name.endswith(("ForCausalLM", "LMHeadModel"))
        or (bool(stops) and "ForConditionalGeneration" in name)
    )


def with_token_ids(config: Config, spec: Spec | None, files: FileSet, ids: Config) -> Config:
    """Return the config with the tokenizer's special ids, and put them in the generation config."""
    changes = {field: n for field, n in ids.items() if n not in stated_ids(config, field)}
    if _EOS in changes and len(others := stated_ids(config, _EOS)) > 1:
        changes[_EOS] = [ids[_EOS], *others]
    if GENERATION_CONFIG in files:
        files.update(GENERATION_CONFIG, **{f: n for f, n in changes.items() if f != _EOS})
    return with_language(config, spec, **changes) if changes else config


def disagreements(config: Config, files: FileSet) -> Iterator[str]:
    """Describe each way in which a model's config and side files would mislead a loader."""
    ids, stops = Tokenizer(files).special_ids(), stop_tokens(config, files)
    if _EOS in ids and _generates_text(config, stops) and ids[_EOS] not in stops:
        yield (
            f"the tokenizer's end token is {ids[_EOS]}, but generation stops at "
            f"{stops or 'no token'}: add it to eos_token_id in {GENERATION_CONFIG}"
        )
    pad = stated_ids(config, _PAD)
    is_scorer = class_of(config).endswith("ForSequenceClassification")
    if is_scorer and pad and _PAD in ids and ids[_PAD] not in pad:
        yield (
            f"the tokenizer pads with {ids[_PAD]}, but the config's pad_token_id is {pad[0]}, so "
            "a padded text is scored at the wrong token"
        )
    size = language_config(config).get("vocab_size")
    for field, number in ids.items():
        if type(size) is int and number >= size:
            yield f"the tokenizer's {field} is {number}, but the config's vocab_size is only {size}"
