"""What the names in a spec's expressions stand for."""

from collections.abc import Mapping
from typing import Any

from unshard.arch.language.errors import UnshardError
from unshard.arch.language.expr import Expr, evaluate


class Scope:
    """A model's config fields, and the values that a spec works out from them."""

    def __init__(
        self, fields: Mapping[str, Any], values: Mapping[str, Expr], origin: str = "the config"
    ) -> None:
        self._fields = fields
        self._values = values
        self._origin = origin
        self._open: set[str] = set()

    def at(self, **fields: Any) -> "Scope":
        """This scope with more names, such as `layer`."""
        return Scope({**self._fields, **fields}, self._values, self._origin)

    def __getitem__(self, name: str) -> Any:
        # Inside its own definition, a value's name means the config's field.
        if name in self._values and name not in self._open:
            self._open.add(name)
            try:
                return self.value(self._values[name])
            finally:
                self._open.remove(name)
        if name not in self._fields:
            raise UnshardError(f"`{name}` is missing from {self._origin}.")
        return self._fields[name]

    def value(self, expr: Expr) -> Any:
        try:
            return evaluate(expr, self.__getitem__)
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
