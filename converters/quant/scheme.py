"""The interface of a quantisation scheme, which built-in schemes and plugins both implement."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from unshard.arch import UnshardError
from unshard.converters.findings import RoundingErrors, about
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors

Stated = Mapping[str, Any]
"""A `quantization_config`."""


@dataclass(frozen=True)
class Scheme(ABC):
    """One way of storing matrices in few bits, as one `quantization_config` describes it.

    A scheme that is only read sets `title` and `methods`, and implements `groups` and `decode`.
    """

    stated: Stated = field(default_factory=dict)
    """The `quantization_config` that the scheme follows."""

    title: ClassVar[str]
    """What messages call the scheme."""
    methods: ClassVar[tuple[str, ...]] = ()
    """The values of `quant_method` that the scheme reads."""
    lists: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)
    """The fields of the `quantization_config` that name the modules which stay plain."""

    @abstractmethod
    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield each quantised matrix's plain name, with the names of its codes and scales."""

    @abstractmethod
    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        """Return the plain matrix, given the tensors that `groups` named for it, in that order."""

    def encode(self, name: str, tensor: LazyTensor, errors: RoundingErrors) -> Tensors:
        raise UnshardError(f"unshard reads {self.title}, but does not write it.")

    def fields(self) -> dict[str, Any]:
        return {}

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
