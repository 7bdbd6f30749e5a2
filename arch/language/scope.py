"""What the names in a spec's expressions stand for."""

import re
from collections.abc import Mapping
from typing import Any

from unshard.arch.errors import MissingFieldError, UnshardError
from unshard.arch.language.expr import Expr, Lookup, evaluate

MOST_EXPERTS = 1 << 13
SAMPLE = "(sample)"
"""Set in a scope, it lets the first expert stand for all. No config has a field of this name."""
ZERO_CENTERED = "(zero-centred)"
_MOST_LOOKUPS = 1_000_000
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class Scope:
    """A model's config fields, and the values that a spec works out from them."""

    def __init__(
        self, fields: Mapping[str, Any], values: Mapping[str, Expr], origin: str = "the config"
    ) -> None:
        self._fields = fields
        self._values = values
        self._origin = origin
        self._open: set[str] = set()
        self._lookups = [0]  # Shared with the scopes of comprehensions, to bound their work too.
        self._asked: set[str] = set()  # Shared with all scopes that are made from this one.

    def at(self, **fields: Any) -> "Scope":
        """This scope with more names, such as `layer`."""
        inner = Scope({**self._fields, **fields}, self._values, self._origin)
        inner._asked = self._asked
        return inner

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._fields

    def __getitem__(self, name: str) -> Any:
        self._asked.add(name)
        self._lookups[0] += 1
        if self._lookups[0] > _MOST_LOOKUPS:
            raise UnshardError(f"the spec's expressions take over {_MOST_LOOKUPS:,} steps.")
        # Inside its own definition, a value's name means the config's field.
        if name in self._values and name not in self._open:
            self._open.add(name)
            try:
                return self.value(self._values[name])
            finally:
                self._open.remove(name)
        if name not in self._fields:
            error = MissingFieldError(f"`{name}` is missing from {self._origin}.")
            error.field = name
            raise error
        return self._fields[name]

    def value(self, expr: Expr) -> Any:
        try:
            return evaluate(expr, self.__getitem__, self._bound)
        except UnshardError:
            raise
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UnshardError(
                f"`{expr}` cannot be worked out from {self._origin}: {error}. Correct those fields."
            ) from None

    def size(self, expr: Expr, most: int = 1 << 31) -> int:
        """The value of an expression that counts something."""
        value = self.value(expr)
        if type(value) is not int or not 0 < value <= most:
            raise UnshardError(
                f"`{expr}` is {value!r} in {self._origin}; it must be a whole number "
                f"from 1 to {most}."
            )
        return value

    def text(self, template: str) -> str:
        """A name, with each `{expression}` in it worked out."""
        return _PLACEHOLDER.sub(lambda found: str(self.value(found[1])), template)

    def experts(self) -> range:
        """The experts to make links for."""
        count = self.size("num_experts", MOST_EXPERTS)
        return range(1 if self._fields.get(SAMPLE) else count)

    def _bound(self, name: str, value: Any) -> Lookup:
        inner = self.at(**{name: value})
        inner._open, inner._lookups = self._open, self._lookups
        return inner.__getitem__


def was_asked(scope: Scope, name: str) -> bool:
    """Whether anything has looked the name up, in this scope or one that is related by `at`."""
    return name in scope._asked
