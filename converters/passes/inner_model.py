"""Put a model that was trained alone back into the whole model that it came from.

`AutoModelForCausalLM` builds only the language model of some vision-language models, trainers
hold only the thinker of an Omni model, and `AutoModel` builds a body with no head. The names that
such a run saves differ from the whole model's only in their roots:

    in the run                      in the whole model
    model.layers.0.mlp.up_proj      model.language_model.layers.0.mlp.up_proj
    visual.blocks.0.attn.qkv        thinker.visual.blocks.0.attn.qkv
"""

import logging
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

from unshard.arch.language import linking
from unshard.arch.names.adapters import (
    REWARD_HEAD,
    UNDER_HEAD,
    VALUE_HEADS,
    root_of,
    without_wrappers,
)
from unshard.arch.names.tensor_names import class_tensors
from unshard.arch.names.transformers import OLDER_SCORE, POOLER, SUB_CONFIGS
from unshard.converters.configs.hf_config import (
    Config,
    class_of,
    generates,
    head_of_class,
    read_config,
)
from unshard.converters.gather.gatherer import Contents
from unshard.converters.lora.run_model import with_root
from unshard.converters.request import Request
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.storage.hf_files import CONFIG

log = logging.getLogger(__name__)
_NEW_HEADS = {root_of(name) for name in (*VALUE_HEADS, REWARD_HEAD, OLDER_SCORE)}
_OF_A_FOLDER = "architectures", "auto_map", "transformers_version", "_name_or_path"


def in_whole_config(config: Config, whole: Config) -> Config:
    """Return the base's config with the run's inside it, if the run's describes an inner model.

    Any other config is returned as it is.
    """
    kind = config.get("model_type")
    is_classifier = head_of_class(class_of(config)) in ("token", "sequence")
    if not kind or is_classifier:
        return config
    if kind == whole.get("model_type"):
        has_head = generates(whole) or class_of(whole).endswith("ForMaskedLM")
        is_inner = has_head and _is_body(config)
        return config | {"architectures": whole["architectures"]} if is_inner else config
    level = whole = deepcopy(whole)
    for name in SUB_CONFIGS:
        if isinstance(level.get(name), dict):
            level = level[name]
            if level.get("model_type") == kind:
                own = {key: value for key, value in config.items() if key not in _OF_A_FOLDER}
                # The outer level repeats some fields, such as the tokens' ids.
                changed = {k: v for k, v in own.items() if k in whole and level.get(k, v) != v}
                level |= own
                log.debug("The run's config is the %s of the base's.", name)
                return whole | changed
    return config


def trained_a_body(moves: Mapping[str, str], request: Request) -> bool:
    """Tell whether the run's model had no head, by its names or else by its own config."""
    if moves:
        return not any(map(UNDER_HEAD.match, moves.values()))
    folder = request.config_folder
    if _is_body(request.config) or not (folder and (folder / CONFIG).is_file()):
        return False
    return _is_body(read_config(folder)[1])


def _is_body(config: Config) -> bool:
    return class_of(config).endswith("Model") and not generates(config)


class WholeModel:
    """The names of the model that a run started from."""

    def __init__(self, base: Contents) -> None:
        self._base, self._hf_names = base, base.hf_names
        config = base.hf_names.config
        tensors = class_tensors(class_of(config), config)
        self._body = tensors.body if tensors else ""

    def _root(self, name: str) -> str:
        """Return a name's root. The class's own prefix for its body is a container too."""
        prefix = self._body if name.startswith(self._body) else ""
        return prefix + root_of(name.removeprefix(prefix))

    @cached_property
    def _names(self) -> set[str]:
        base, hf_names = self._base, self._hf_names
        if not base.producer_spec:
            return {*base.body, *base.heads.names.values()}
        assert hf_names.spec is not None
        towers = (f"{part.hf}." for part in hf_names.spec.parts if part.hf and not part.spec)
        return {
            *(link.hf for link in linking.sample(hf_names.spec, hf_names.config) if link.hf),
            *towers,
        }

    @cached_property
    def _roots(self) -> dict[str, str]:
        """The name in memory of each root that the Hub's names have."""
        examples = {self._root(name): name for name in self._names}
        return {root: self._root(self._hf_names.in_memory(name)) for root, name in examples.items()}

    def has(self, name: str) -> bool:
        """Tell whether the base has a tensor, which may be named as an inner model names it."""
        return self._hf_names.on_hub(with_root(name, self.moves([name]))) in self._names

    def has_room_for(self, names: Iterable[str]) -> bool:
        """Tell whether the base has the root of each name. A class of unknown parts has any."""
        return not self._hf_names.known or all(self._counterparts(names).values())

    def moves(self, names: Iterable[str]) -> dict[str, str]:
        """Return the whole model's root for each root of `names`, if they are an inner model's.

        They are if some root is foreign to the whole model, and each has a single counterpart.
        """
        found = self._counterparts(names) if self._hf_names.known else {}
        is_inner = found.keys() - self._roots.keys() - set(self._roots.values())
        if not is_inner or not all(found.values()):
            return {}
        # A root that transformers renames, and does not just move, is left to the usual renames.
        return {old: new for old, new in found.items() if old != new and _last(old) == _last(new)}

    def _counterparts(self, names: Iterable[str]) -> dict[str, str]:
        """Map each root to the base's root in memory that has the same last step, or to ""."""
        found = {}
        for root, name in {self._root(name): name for name in names}.items():
            if known := self._roots.get(self._root(self._hf_names.on_hub(name))):
                found[root] = known
            elif root == POOLER and f"{self._body}encoder" in self._roots:
                found[root] = self._body + root
            elif root not in _NEW_HEADS:
                alike = {own for own in self._roots.values() if _last(own) == _last(root)}
                found[root] = alike.pop() if len(alike) == 1 else ""
        return found

    def holding(self, catalogue: Catalogue) -> tuple[Catalogue, dict[str, str]]:
        """Return a catalogue under the whole model's names, and the run's name for each root."""
        if catalogue.naming != "hf":
            return catalogue, {}
        moves = self.moves(map(without_wrappers, catalogue.tensors))
        if not moves:
            return catalogue, {}
        log.debug("The run trained an inner model, whose names move so: %s.", moves)

        def moved(name: str) -> str:
            return with_root(without_wrappers(name), moves)

        tensors = {moved(name): tensor for name, tensor in catalogue.tensors.items()}
        trained = catalogue.trained and set(map(moved, catalogue.trained))
        note = "The run trained one part of the base, so the result has the whole model's names."
        whole = replace(catalogue, tensors=tensors, trained=trained, notes=[*catalogue.notes, note])
        return whole, {new: old for old, new in moves.items()}


def _last(root: str) -> str:
    return root.rpartition(".")[2]
