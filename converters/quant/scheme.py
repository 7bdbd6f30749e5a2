"""A scheme: which stored tensors stand for a matrix, and what the config says of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors, about
from unshard.converters.tensors.lazy import LazyTensor, Shape

Tensors = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class Scheme(ABC):
    stated: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` that it follows, if any."""

    title: ClassVar[str]
    lists: ClassVar[tuple[str, ...]]
    """The config's fields that name the modules which stay plain."""

    @abstractmethod
    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        """The name of each quantised tensor, with those of its codes, its scales and the like."""

    @abstractmethod
    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor: ...

    @abstractmethod
    def encode(self, name: str, tensor: LazyTensor, errors: RoundingErrors) -> Tensors: ...

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Its `quantization_config`, but for the lists."""

    def decoded(self, stored: Tensors) -> dict[str, LazyTensor]:
        plain = dict(stored)
        for name, parts in self.groups(stored):
            with about(name):
                if absent := [part for part in parts if part not in stored]:
                    raise UnshardError(f"{absent[0]} is missing. Copy the model's folder whole.")
                tensor = self.decode(name, *map(plain.pop, parts))
                if plain.setdefault(name, tensor) is not tensor:
                    raise UnshardError("it is stored both plain and quantised. Remove one form.")
        return plain

    def config(self, plain: Sequence[str]) -> dict[str, Any]:
        """Loaders read different lists, and match patterns differently, so each names all."""
        return self.fields() | dict(self.stated) | {name: list(plain) for name in self.lists}

    def leaves(self, module: str) -> bool:
        """Whether the config that it follows keeps this module plain."""
        patterns = (pattern for name in self.lists for pattern in self.stated.get(name) or ())
        return any(matches(str(pattern), module) for pattern in patterns)


def matches(pattern: str, module: str) -> bool:
    """A regular expression after `re:`. Else a glob, of whole steps anywhere in the name."""
    if not pattern.startswith("re:"):
        steps = f".{pattern.strip('.')}."
        if "*" not in pattern:
            return steps in f".{module}."
        return fnmatchcase(f".{module}.", f"*{steps}*")
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise UnshardError(
            f"the quantization_config's pattern {pattern!r} is invalid ({error}). Correct it."
        ) from None


def require_shape(what: str, tensor: LazyTensor, wanted: Shape, dtypes: Sequence[str]) -> None:
    if tensor.shape != wanted or tensor.dtype.name not in dtypes:
        raise UnshardError(
            f"its {what} are {tensor.dtype} {list(tensor.shape)}, but the quantization_config "
            f"implies {' or '.join(dtypes)} {list(wanted)}. Check that the config is this model's."
        )
