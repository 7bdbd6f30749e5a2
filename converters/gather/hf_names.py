"""From the names that an HF model has in a trainer's memory to those that the Hub has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from re import escape
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language import linking
from unshard.arch.megatron.modules import MARKER_NAME
from unshard.arch.names import torchtitan, transformers
from unshard.arch.names.rewrites import Rewrite, Rewrites, renamed
from unshard.converters.configs.hf_config import Config, class_of, language_config
from unshard.converters.findings import about
from unshard.converters.gather.link_table import halves_order
from unshard.converters.tensors.lazy import (
    LazyTensor,
    Shape,
    Tensors,
    concat,
    rows,
    scattered,
    with_rows,
)


@dataclass(frozen=True)
class HfNames:
    rewrites: Rewrites = field(default_factory=Rewrites)
    known: bool = False
    """If not, the tensors keep their names."""
    spec: Spec | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    foreign: bool = False
    """The names are another library's, not transformers'."""
    in_base: Mapping[str, str] = field(default_factory=dict)
    """For an unknown class: the checkpoint's names that the base model has in another form."""

    @classmethod
    def of(cls, spec: Spec | None, config: Config, names: Sequence[str] = ()) -> "HfNames":
        """`names` are the stored ones, which may show that they are not transformers' at all."""
        name = spec.hf_class() if spec else class_of(config)
        found = transformers.rewrites(name, config)
        if any(map(torchtitan.MARKER_NAME.fullmatch, names)) and not _is_hubs(name, config, names):
            if not spec or spec.classes not in torchtitan.BY_CLASSES:
                raise UnshardError(
                    "the tensors have torchtitan's names, which unshard knows only for "
                    f"{listing(torchtitan.BY_CLASSES)}. Check the config, or export the model "
                    "with torchtitan's own convert_to_hf."
                )
            return cls(torchtitan.BY_CLASSES[spec.classes], True, spec, config, foreign=True)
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
        """Return the spec's names by what transformers calls them. Its renames do not invert."""
        return {self.in_memory(name): name for name in self._shapes} if self._dropped_prefix else {}

    def in_memory(self, name: str) -> str:
        """Return the name that transformers holds a tensor of the Hub under."""
        if own := next((own for own, base in self.in_base.items() if base == name), None):
            return own
        prefix = self._dropped_prefix
        name = renamed(name.removeprefix(prefix), self.rewrites.to_stored, once=True)
        return name if name.partition(".")[0] in transformers.HEADS else prefix + name

    def on_hub(self, name: str) -> str:
        """A name that is the Hub's already, or that of an older transformers, works too."""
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
        """`in_memory`: transformers 5 held them, which some tensors' names do not show."""
        if not (self.rewrites.reshapes or self.rewrites.renames):
            return stored
        made: Tensors = {}
        shares: dict[str, dict[int, tuple[LazyTensor, Any]]] = defaultdict(dict)
        for old, tensor in stored.items():
            name = self.in_memory(old)
            results = ((r, r.apply(name, once=True)) for r in self.rewrites.reshapes)
            rewrite, names = next((pair for pair in results if pair[1] is not None), (None, None))
            if rewrite and names == []:
                left_out[old] = tensor
            elif not (rewrite and names and self._is_due(name, tensor, rewrite, in_memory, notes)):
                _add(made, self.on_hub(old), tensor)
            elif (first := (*rewrite.steps, [""])[0])[0] == "join":
                shares[names[0]][first[2]] = tensor, rewrite.steps
            else:
                self._reshape(made, old, names, tensor, rewrite.steps)
        for name, parts in shares.items():
            (_, axis, _, count), *steps = next(iter(parts.values()))[1]
            with about(name):
                if len(parts) != count:
                    raise UnshardError(f"the checkpoint has {len(parts)} of its {count} parts.")
                whole = concat([parts[index][0] for index in range(count)], axis)
            self._reshape(made, name, [name], whole, steps)
        return made

    def _is_due(
        self, name: str, tensor: LazyTensor, rewrite: Rewrite, in_memory: bool, notes: list[str]
    ) -> bool:
        """A tensor that changes under one name may have changed already."""
        if self.foreign or rewrite.apply(name) != [name]:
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

    def _reshape(
        self, made: Tensors, old: str, names: list[str], tensor: LazyTensor, steps: Sequence[Any]
    ) -> None:
        with about(old):
            for name, part in self._stepped(names, tensor, steps):
                _add(made, self._renamed(name), part)

    def _stepped(
        self, names: list[str], tensor: LazyTensor, steps: Sequence[Any]
    ) -> Iterator[tuple[str, LazyTensor]]:
        if not steps:
            yield names[0], tensor
            return
        (step, *axes), *rest = steps
        if max(axes, default=0) >= len(tensor.shape) or not tensor.shape:
            raise UnshardError(
                f"it is {list(tensor.shape)}, unlike this class's. Check the config."
            )
        length = tensor.shape[axes[0] if axes else 0]
        if step == "split" and not length % len(names):
            size = length // len(names)
            for index, name in enumerate(names):
                part = tensor.take(axes[0], range(index * size, (index + 1) * size))
                yield from self._stepped([name], part, rest)
        elif step == "unstack" and length <= 1 << 16:
            for index, part in enumerate(tensor.unstack()):
                yield from self._stepped([names[0].replace("*", str(index))], part, rest)
        else:
            yield from self._stepped(names, self._reordered(tensor, step, axes, length), rest)

    def _reordered(self, tensor: LazyTensor, step: str, axes: list[int], length: int) -> LazyTensor:
        turns = range(0, length, 2), range(1, length, 2)
        if step == "swap":
            swapped = {axes[0]: axes[1], axes[1]: axes[0]}
            return tensor.permuted([swapped.get(axis, axis) for axis in range(len(tensor.shape))])
        if step == "pad":
            return with_rows(
                tensor,
                max(length, language_config(dict(self.config), self.spec).get("vocab_size") or 0),
            )
        if step == "pair":
            return scattered(tensor, turns, length, axes[0])
        if step == "unpair":
            return rows(tensor, turns, axes[0])
        head = self.spec.scope(self.config).size("head_dim") if self.spec else 0
        if step == "rotary" and head and not length % head:
            return rows(tensor, halves_order(length, head, head))
        raise UnshardError(f"it is {list(tensor.shape)}, unlike this class's. Check the config.")


def _is_hubs(name: str, config: Config, names: Sequence[str]) -> bool:
    """Whether the embedding has the name that the Hub gives this class's."""
    facts = transformers.facts(name, config.get("model_type"))
    renames = (transformers.rewrites(name, config) or Rewrites()).renames
    return facts is not None and renamed(facts.embedding or "", renames) in names


def _add(made: Tensors, name: str, tensor: LazyTensor) -> None:
    if made.setdefault(name, tensor) != tensor:
        raise UnshardError(f"two tensors would both be {name}. Save only one of them.")
