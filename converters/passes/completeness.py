"""Finding what is missing from a model that has no spec, as far as its config alone shows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from unshard.arch.errors import spans
from unshard.arch.names import transformers
from unshard.arch.names.transformers import DEPTHS, EXPERT_COUNTS, EXPERTS, LAYERS, TOWER_CONFIGS
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    generates,
    is_tied,
    language_config,
    levels,
)
from unshard.converters.hf_model import HfModel

_NUMBER = re.compile(r"\.(\d{1,6})(?=\.)")


def check_counts(model: HfModel) -> None:
    """Record the experts, layers and head that the config has and the tensors lack."""
    if short := next(_short_of_experts(model), None):
        model.findings.problems.append(
            f"{short} The run may have split them over an axis that its checkpoint does not show. "
            "Gather the experts in the trainer, or correct the config."
        )
    facts = transformers.facts(class_of(model.config), model.config.get("model_type"))
    # The model's own code may read these fields otherwise.
    if facts and model.names.known and "auto_map" not in model.config:
        for text in _absent(model, facts):
            model.findings.mismatch(text)


def stacks_in(names: Iterable[str]) -> dict[str, set[int]]:
    """Return the numbers that occur in each list of modules, such as `model.layers`."""
    stacks = defaultdict(set)
    for name in names:
        for number in _NUMBER.finditer(name):
            stacks[name[: number.start()]].add(int(number[1]))
    return stacks


def _short_of_experts(model: HfModel) -> Iterator[str]:
    values = (level.get(name) for level in levels(model.config) for name in EXPERT_COUNTS)
    if not (wanted := min((n for n in values if type(n) is int and n > 0), default=0)):
        return
    stacks = stacks_in(model.tensors)
    held = {name: len(each) for name, each in stacks.items() if name.endswith(f".{EXPERTS}")}
    for name, tensor in model.tensors.items():
        steps = model.names.in_memory(name).split(".")[-3:-1] if len(tensor.shape) == 3 else []
        if EXPERTS in steps and not steps[-1].isdigit():
            held[name] = tensor.shape[0]
    for name, count in held.items():
        if count < wanted:
            yield f"{name} holds {count} experts, but the config has {wanted}."


def _absent(model: HfModel, facts: transformers.Facts) -> Iterator[str]:
    config, head = model.config, model.roles["lm_head"]
    stated = is_tied(config, None)
    has_own = facts.head and model.head == "lm" and not (facts.tied if stated is None else stated)
    if has_own and generates(config) and head not in model.tensors:
        yield f"the checkpoint lacks {head}, and the config's tie_word_embeddings is not true"
    embedding = model.roles.get("embedding", "").rsplit(".", 2)[0]
    stacks = stacks_in(model.tensors)
    inner = {name: held for name, held in stacks.items() if name.rpartition(".")[0] == embedding}
    depth = _depth(language_config(config))
    if len(inner) == 1:
        ((name, held),) = inner.items()
        if lacking := set(range(depth)) - held:
            yield f"the config has {depth} layers, but {name} lacks layer {spans(lacking)}"
    beside = any(not name.startswith(f"{embedding}.{LAYERS}") for name in stacks.keys() - inner)
    if inner and not beside and class_of(config).endswith("ForConditionalGeneration"):
        for field in TOWER_CONFIGS:
            if isinstance(config.get(field), dict) and _depth(config[field]):
                yield (
                    f"the checkpoint has no layers for the config's {field} (if the run froze that "
                    "part and did not save it, --base supplies it)"
                )


def _depth(level: Config) -> int:
    return min(next((level[name] for name in DEPTHS if type(level.get(name)) is int), 0), 1 << 16)
