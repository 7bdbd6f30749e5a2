"""Finding what is missing from a model that has no spec, as far as its config alone shows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from unshard.arch.errors import listing, spans
from unshard.arch.names import transformers
from unshard.arch.names.tensor_names import ClassTensors, class_tensors, model_types, pattern_of
from unshard.arch.names.transformers import (
    DEPTHS,
    EXPERT_COUNTS,
    EXPERTS,
    LAYERS,
    MTP_NAME,
    POOLER,
    TOWER_CONFIGS,
)
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    generates,
    is_tied,
    language_config,
    levels,
)
from unshard.converters.gather.gatherer import is_quantised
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
    if model.names.known and "auto_map" not in model.config:
        # A missing layer or head would only be reported a second time by its tensors' names.
        absent = list(_absent(model, facts)) if facts else []
        for text in absent or _unlike_class(model, facts):
            model.findings.mismatch(text)


def stacks_in(names: Iterable[str]) -> dict[str, set[int]]:
    """Return the numbers that occur in each list of modules, such as `model.layers`."""
    stacks = defaultdict(set)
    for name in names:
        for number in _NUMBER.finditer(name):
            stacks[name[: number.start()]].add(int(number[1]))
    return stacks


def _short_of_experts(model: HfModel) -> Iterator[str]:
    values = (each.get(name) for each in _with_layers(model.config) for name in EXPERT_COUNTS)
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


def _with_layers(config: Config) -> Iterator[Config]:
    """Yield each level of a config, and the fields that a level sets for single layers."""
    for level in levels(config):
        yield level
        if isinstance(layers := level.get("per_layer_config"), dict):
            yield from (layer for layer in layers.values() if isinstance(layer, dict))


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
    if embedding and len(inner) == 1:
        ((name, held),) = inner.items()
        if lacking := set(range(depth)) - held:
            yield f"the config has {depth} layers, but {name} lacks layer {spans(lacking)}"
    beside = any(not name.startswith(f"{embedding}.{LAYERS}") for name in stacks.keys() - inner)
    tensors = class_tensors(class_of(config), config)
    # A few towers do not number their layers on the Hub.
    is_numbered = tensors is None or any(
        "#" in name and not name.startswith(f"{embedding}.{LAYERS}") for name in tensors.known
    )
    has_towers = is_numbered and class_of(config).endswith("ForConditionalGeneration")
    if inner and not beside and has_towers:
        for field in TOWER_CONFIGS:
            if isinstance(config.get(field), dict) and _depth(config[field]):
                yield (
                    f"the checkpoint has no layers for the config's {field} (if the run froze that "
                    "part and did not save it, --base supplies it)"
                )


def _unlike_class(model: HfModel, facts: transformers.Facts | None) -> Iterator[str]:
    """Describe the tensors that transformers would not find, and so would fill at random."""
    hf_class = class_of(model.config)
    tensors = class_tensors(hf_class, model.config)
    if tensors is None or not tensors.is_exact or is_quantised(model.tensors):
        return
    unbuilt = transformers.unbuilt_layers(language_config(model.config))
    names = [n for n in model.tensors if not (n.startswith(unbuilt) or MTP_NAME.search(n))]
    loaded = tensors.loaded_as(names)
    held = {pattern_of(new): name for name, new in loaded.items()}
    absent = _unheld(tensors, held.keys(), model.roles["lm_head"])
    is_classifier = hf_class.endswith("Classification")
    if not is_classifier and any(name != new for name, new in loaded.items()):
        # A body that is published alone often keeps the name of the class that it came from.
        absent = [name for name in absent if name.startswith(tensors.body)]
    for pattern, name in held.items():
        if pattern in tensors.known or not _is_stray_matrix(model, name):
            continue
        # A matrix that the class lacks, where the class has one that is not stored, is misnamed.
        module = _deepest_module(pattern, tensors.known)
        wanted = [each for each in absent if each.startswith(module)]
        if "#" in module and not wanted:
            wanted = _in_other_layers(model, name, module, held, tensors)
        if wanted and ("#" in module or tensors.required & {*wanted}):
            yield (
                f"the checkpoint has {name}, which {hf_class} does not load, and lacks "
                f"{listing(wanted, 3)}. The names seem to be the trainer's own, and transformers "
                "would fill in random weights. Export the model with the trainer's own tool"
            )
            return
    # A config may give every layer experts, or none, in ways that the patterns do not foresee.
    mixed = tuple(name.partition(f"{EXPERTS}.")[0] for name in held if f".{EXPERTS}." in name)
    required = (name for name in absent if name in tensors.required and not name.startswith(mixed))
    if lacking := [name for name in required if _is_vital(name, model, facts, tensors)]:
        yield f"the checkpoint lacks {listing(lacking, 3)}, to which {hf_class} gives random values"


def _unheld(tensors: ClassTensors, held: Collection[str], head: str) -> list[str]:
    """Return the class's weights that are not held. Experts may be stacked or one by one."""

    def is_single(name: str) -> bool:
        return f".{EXPERTS}.#." in name

    def holder(name: str) -> str:
        return name.partition(f".{EXPERTS}.")[0]

    forms = {holder(n): is_single(n) for n in held if f".{EXPERTS}." in n and n in tensors.known}
    return sorted(
        name
        for name in tensors.known - {*held, head}
        if not name.endswith("bias") and forms.get(holder(name), is_single(name)) == is_single(name)
    )


def _is_stray_matrix(model: HfModel, name: str) -> bool:
    """Tell whether a tensor that the class lacks may be a weight, and not a head or a buffer."""
    tensor = model.tensors[name]
    is_head = name in model.roles.values() and name != model.roles.get("embedding")
    is_matrix = len(tensor.shape) > 1 and tensor.dtype.floating
    return is_matrix and not is_head and not name.endswith(("bias", "mask"))


def _in_other_layers(
    model: HfModel, stray: str, module: str, held: Mapping[str, str], tensors: ClassTensors
) -> list[str]:
    """Return the tensors of a stray's shape that its module lacks, and has in other layers."""
    own = stray.removesuffix(stray.split(".", module.count("."))[-1])
    alike = (
        own + pattern.removeprefix(module)
        for pattern, name in held.items()
        if pattern in tensors.known and pattern.startswith(module)
        if model.tensors[name].shape == model.tensors[stray].shape
    )
    return [name for name in alike if "#" not in name and name not in model.tensors]


def _is_vital(
    name: str, model: HfModel, facts: transformers.Facts | None, tensors: ClassTensors
) -> bool:
    """Tell whether a sound folder always has a tensor that the class has under every config.

    Folders may lack a tower, a table that transformers computes, or one copy of a shared tensor.
    """
    if facts and facts.embedding:
        language = model.names.on_hub(facts.embedding).rsplit(".", 2)[0]
        if name.startswith(f"{language}."):
            return True
    if not name.endswith(".weight"):
        return False
    if "#" in name:
        return not model_types(model.config)
    in_head = f".{POOLER}." in name or not model.names.in_memory(name).startswith(tensors.body)
    return in_head and class_of(model.config).endswith("Classification")


def _deepest_module(pattern: str, known: Collection[str]) -> str:
    """Return the longest start of a name that is a module of the class, with its dot."""
    starts = (pattern[: dot.end()] for dot in re.finditer(r"\.", pattern))
    return max((s for s in starts if any(name.startswith(s) for name in known)), default="")


def _depth(level: Config) -> int:
    return min(next((level[name] for name in DEPTHS if type(level.get(name)) is int), 0), 1 << 16)
