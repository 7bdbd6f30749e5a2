"""Put a model that was trained alone back into the whole model that it came from.

`AutoModelForCausalLM` builds only the language model of some vision-language models, trainers
hold only the thinker of an Omni model, and `AutoModel` builds a body with no head. The names that
such a run saves differ from the whole model's only in their roots:

    in the run                      in the whole model
    model.layers.0.mlp.up_proj      model.language_model.layers.0.mlp.up_proj
    visual.blocks.0.attn.qkv        thinker.visual.blocks.0.attn.qkv
"""

import logging
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

from unshard.arch.language import linking
from unshard.arch.names.adapters import REWARD_HEAD, VALUE_HEADS, root_of, without_wrappers
from unshard.arch.names.transformers import OLDER_SCORE, SUB_CONFIGS
from unshard.converters.configs.hf_config import Config, class_of, generates, head_of_class
from unshard.converters.gather.gatherer import Contents
from unshard.converters.lora.run_model import with_root
from unshard.converters.sources.catalogue import Catalogue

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
        is_body = class_of(config).endswith("Model") and not generates(config) and generates(whole)
        return config | {"architectures": whole["architectures"]} if is_body else config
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


class WholeModel:
    """The names of the model that a run started from."""

    def __init__(self, base: Contents) -> None:
        self._base, self._hf_names = base, base.hf_names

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
        examples = {root_of(name): name for name in self._names}
        return {root: root_of(self._hf_names.in_memory(name)) for root, name in examples.items()}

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
        for root, name in {root_of(name): name for name in names}.items():
            if known := self._roots.get(root_of(self._hf_names.on_hub(name))):
                found[root] = known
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
