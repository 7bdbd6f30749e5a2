"""Translate between the names that transformers holds tensors under and those on the Hub."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from re import escape
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.language import linking
from unshard.arch.megatron.modules import MARKER_NAME
from unshard.arch.names import transformers
from unshard.arch.names.rewrites import Rewrite, Rewrites, renamed
from unshard.arch.names.tensor_names import class_tensors, pattern_of
from unshard.converters.configs.hf_config import Config, class_of
from unshard.converters.gather.rewrite_steps import Stepper
from unshard.converters.tensors.lazy import (
    LazyTensor,
    Shape,
    Tensors,
)

_MOST_CONTAINERS = 6


@dataclass(frozen=True)
class HfNames:
    """The two namings of one class's tensors."""

    rewrites: Rewrites = field(default_factory=Rewrites)
    known: bool = False
    """Whether the class's naming is known. If it is not, the tensors keep their names."""
    spec: Spec | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    in_base: Mapping[str, str] = field(default_factory=dict)
    """For an unknown class: the checkpoint's names that the base model has in another form."""

    @classmethod
    def of(cls, spec: Spec | None, config: Config, names: Sequence[str] = ()) -> "HfNames":
        """Return the naming of a config's class. `names` are the checkpoint's, if it is at hand."""
        name = spec.hf_class() if spec else class_of(config)
        found = transformers.rewrites(name, config)
        if odd := next(filter(MARKER_NAME.search, names), None):
            raise UnshardError(
                f"{odd} is a tensor of a Megatron model, but this format does not record how "
                "Megatron cut it. Save the model with `--ckpt-format torch_dist`."
            )
        unknown = [r for r in found.reshapes if ["unknown"] in r.steps] if found else []
        if found and any(rewrite.apply(name) for rewrite in unknown for name in names):
            # A spec's links say where such tensors go. Without a spec, nothing can.
            usable = [rewrite for rewrite in found.reshapes if rewrite not in unknown]
            found = found._replace(reshapes=usable) if spec else None
        known, found = bool(spec) or found is not None, found or Rewrites()
        loaded = spec.language.loaded_names.items() if spec else ()
        own = [Rewrite(rf"(?<=\.){escape(memory)}$", [hub]) for hub, memory in loaded]
        back = [Rewrite(rf"(?<=\.){escape(hub)}$", [memory]) for hub, memory in loaded]
        both = Rewrites(found.reshapes, [*own, *found.renames], [*found.to_stored, *back])
        return cls(both, known, spec, config)

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        links = linking.sample(self.spec, self.config) if self.spec else []
        return {link.hf: link.hf_shape for link in links}

    @cached_property
    def _dropped_prefix(self) -> str:
        """Return the prefix of the model's body in memory, if the published names lack it."""
        facts = transformers.facts(self.spec.hf_class(), None) if self.spec else None
        embedding = (facts and facts.embedding) or ""
        prefix, dot, rest = embedding.partition(".")
        whole, bare = (renamed(name, self.rewrites.renames) for name in (embedding, rest))
        return prefix + dot if bare in self._shapes and whole not in self._shapes else ""

    @cached_property
    def _by_name_in_memory(self) -> dict[str, str]:
        """Return the spec's names by what transformers calls them. The renames have no inverse."""
        return {self.in_memory(name): name for name in self._shapes} if self._dropped_prefix else {}

    def in_memory(self, name: str) -> str:
        """Return the name that transformers holds a tensor of the Hub under."""
        if own := next((own for own, base in self.in_base.items() if base == name), None):
            return own
        prefix = self._dropped_prefix
        name = renamed(name.removeprefix(prefix), self.rewrites.to_stored, once=True)
        return name if name.partition(".")[0] in transformers.HEADS else prefix + name

    def on_hub(self, name: str) -> str:
        """Return the Hub's name for a tensor, given its name in any release of transformers."""
        if name in self.in_base:
            return self.in_base[name]
        if name in self._shapes:
            return name
        name = self.in_memory(name)
        return self._by_name_in_memory.get(name) or self._renamed(name)

    def _renamed(self, name: str) -> str:
        return renamed(name.removeprefix(self._dropped_prefix), self.rewrites.renames)

    def tensors(
        self, stored: Tensors, in_memory: bool, left_out: Tensors, notes: list[str]
    ) -> Tensors:
        """Return tensors under the Hub's names and in the Hub's shapes.

        `in_memory` says that the tensors are as transformers 5 held them, which not every name
        shows. Tensors that the Hub's model has no place for are moved to `left_out`.
        """
        stored = self._repaired(stored, notes)
        if not (self.rewrites.reshapes or self.rewrites.renames):
            return stored
        made: Tensors = {}
        stepper = Stepper(self.spec, self.config)
        for old, tensor in stored.items():
            name = self.in_memory(old)
            results = ((r, r.apply(name, once=True)) for r in self.rewrites.reshapes)
            rewrite, names = next((pair for pair in results if pair[1] is not None), (None, None))
            if rewrite and names == []:
                left_out[old] = tensor
            elif not (rewrite and names and self._is_due(name, tensor, rewrite, in_memory, notes)):
                _add(made, self.on_hub(old), tensor)
            else:
                for new, part in stepper.apply(old, names, tensor, rewrite.steps):
                    _add(made, self._renamed(new), part)
        for name, part in stepper.joined():
            _add(made, self._renamed(name), part)
        return made

    def _repaired(self, stored: Tensors, notes: list[str]) -> Tensors:
        """Correct the names that some releases of transformers 5 saved wrongly.

        Those wrote `model.language_model.language_model.layers` or `model.language_model.visual`.
        """
        if misnamed := transformers.MISNAMED.get(str(self.config.get("model_type"))):
            stored = {misnamed.get(name, name): tensor for name, tensor in stored.items()}
        nested = [name for name in stored if len(_containers_in(name)) > 1]
        hf_class = self.spec.hf_class() if self.spec else class_of(self.config)
        tensors = class_tensors(hf_class, self.config) if nested and self.known else None
        if tensors is None:
            return stored
        known = tensors.known | set(map(pattern_of, self._shapes))
        surplus: dict[str, tuple[int, ...]] = {}
        for pattern, name in {pattern_of(name): name for name in nested}.items():
            places = _containers_in(name)[:_MOST_CONTAINERS]
            choices = (each for n in range(len(places)) for each in combinations(places, n))
            fitting = (c for c in choices if pattern_of(self.on_hub(_without(name, c))) in known)
            if steps := next(fitting, ()):
                surplus[pattern] = steps
        if not surplus:
            return stored
        made: Tensors = {}
        for name, tensor in stored.items():
            _add(made, _without(name, surplus.get(pattern_of(name), ())), tensor)
        example = next(name for name in nested if pattern_of(name) in surplus)
        notes.append(f"Names such as {example} had a surplus prefix, which is removed.")
        return made

    def _is_due(
        self, name: str, tensor: LazyTensor, rewrite: Rewrite, in_memory: bool, notes: list[str]
    ) -> bool:
        """Return whether to reshape a tensor. One that keeps its name may be reshaped already."""
        if rewrite.apply(name) != [name]:
            return True
        wanted = self._shapes.get(self.on_hub(name))
        if wanted is None or [step[0] for step in rewrite.steps] != ["swap"]:
            return in_memory
        if len(set(wanted[-2:])) == 1:
            notes.append(
                "Some experts' matrices are square, so no shape shows whether they are transposed. "
                "They stay as they are stored; transformers 5 reads them as [out, in], and older "
                "loaders as [in, out]."
            )
        return tensor.shape != wanted


def _containers_in(name: str) -> list[int]:
    """Return the places of a name's steps that only wrap a model, such as `language_model`."""
    return [at for at, step in enumerate(name.split(".")) if step in transformers.CONTAINERS]


def _without(name: str, places: Collection[int]) -> str:
    return ".".join(step for at, step in enumerate(name.split(".")) if at not in places)


def _add(made: Tensors, name: str, tensor: LazyTensor) -> None:
    if made.setdefault(name, tensor) != tensor:
        raise UnshardError(f"two tensors would both be {name}. Save only one of them.")
