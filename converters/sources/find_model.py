"""Find the model in what a script saved, under whatever keys and prefixes the script chose."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.adapters import MODEL_ROOTS, WRAPPERS
from unshard.arch.names.tensor_names import class_tensors
from unshard.converters.configs.hf_config import class_of
from unshard.converters.sources.catalogue import Hints
from unshard.converters.sources.trainer_state import looks_like_weights

log = logging.getLogger(__name__)

_CALLED_MODEL = re.compile(
    r"(app\.|state\.)?"
    r"(((model|module|net|network|weights)(_state(_dict)?)?|state_dict|_orig_mod|_forward_module)\.?)+"
)
_KEPT_WRAPPERS = re.compile(r"(?<![^.])(pretrained_model\.|base_model\.model\.).*")
"""TRL keeps a value head beside its wrapper, so the prefix of the whole model ends before that."""


class Names(NamedTuple):
    """A state dict's names, sorted into the model's and the rest."""

    own: dict[str, str]
    """For each of the model's tensors, the stored name and the name without a prefix."""
    others: list[str]
    """The modules beside the model, such as an EMA copy or a reference model."""


def choose_dict(dicts: Mapping[str, Collection[str]]) -> str:
    """Return the key of the saved dict that is the model. `dicts` has each one's tensor names."""
    models = [key for key, names in dicts.items() if any(n.endswith(".weight") for n in names)]
    if list(dicts) == [""]:
        return ""
    if not models:
        found = f", only {listing(map(repr, dicts))}" if dicts else ""
        raise UnshardError(f"it holds no model's state dict{found}. Save `model.state_dict()`.")
    return the_model(models)


def without_prefix(stored: Collection[str], hints: Hints) -> Names:
    """Remove the prefix that a script or a wrapping module put before the model's names.

    A training module may hold several models, or a loss with weights of its own. The name that the
    config's class gives its embedding, or another of its modules, shows where each model begins.
    """
    bare = {name: WRAPPERS.sub("", name) for name in stored}
    starts = _prefixes(bare.values(), hints.embeddings) or _by_landmark(bare.values(), hints)
    if "" in starts:
        prefix = ""
        strays = tuple(start for start in starts if start and _is_copy(start, bare.values()))
    else:
        prefix, strays = the_model(starts) if starts else _common_prefix(bare.values()), ()
    if prefix:
        log.debug("The model's names start with %r", prefix)
    own, others = {}, dict[str, None]()
    for name, plain in bare.items():
        if plain.startswith(prefix) and not plain.startswith(strays):
            own[name] = plain.removeprefix(prefix)
        elif looks_like_weights(plain):
            others[plain.partition(".")[0]] = None
    return Names(own, list(others))


def the_model(keys: list[str]) -> str:
    """Choose among several models: beside an average or a reference, one is called the model."""
    called = [key for key in keys if _CALLED_MODEL.fullmatch(key)]
    if len(keys) > 1 and len(called) != 1:
        raise UnshardError(
            f"it holds {len(keys)} models' weights ({listing(map(repr, keys))}). Save one model's "
            "state dict on its own."
        )
    return (called or keys)[0]


def _prefixes(names: Collection[str], roots: Collection[str]) -> list[str]:
    """Return whatever comes before any of the `roots` in a name, each once."""
    found: dict[str, None] = {}
    for name in names:
        for root in roots:
            if (at := f".{name}".find(f".{root}")) >= 0:
                found[_KEPT_WRAPPERS.sub("", name[:at])] = None
    return list(found)


def _by_landmark(names: Collection[str], hints: Hints) -> list[str]:
    """Return whatever comes before the first of the class's own tensors that the names have."""
    if hints.embeddings or not (tensors := class_tensors(class_of(hints.config), hints.config)):
        return []
    in_body = (name for name in tensors.required if name.startswith(tensors.body))
    # The longest name is the least likely to be the end of another.
    landmarks = sorted((name for name in in_body if "#" not in name), key=lambda n: (-len(n), n))
    return next(filter(None, (_prefixes(names, [landmark]) for landmark in landmarks)), [])


def _common_prefix(names: Collection[str]) -> str:
    """Return the prefix before a name that most models have, if every name starts with it."""
    prefix = next(iter(_prefixes(names, MODEL_ROOTS)), "")
    return prefix if all(name.startswith(prefix) for name in names) else ""


def _is_copy(prefix: str, names: Collection[str]) -> bool:
    """Return whether the names under a prefix repeat the model's, and so are no part of it."""
    inner = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    return inner <= set(names) and 3 * len(inner) > len(names)
