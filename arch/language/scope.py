"""The values of the names in a spec's expressions."""

import re
from collections.abc import Mapping
from typing import Any

from unshard.arch.errors import MissingFieldError, UnshardError
from unshard.arch.language.expr import Expr, Lookup, evaluate

MOST_EXPERTS = 1 << 11
MOST_STACKED = 100_000
_MOST_LOOKUPS = 1_000_000
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class Scope:
    """A model's config fields, and the values that a spec computes from them.

    Args:
        fields: The config.
        values: Named expressions. They take precedence over fields of the same name.
        origin: What error messages call the source of the fields.
        one_expert: Make links for the first expert only. That is enough to tell names and cuts.
        zero_centered: Hugging Face stores the scales of this model's norms minus one.

    >>> scope = Scope({"hidden_size": 64, "heads": 4}, {"head_dim": "hidden_size // heads"})
    >>> scope.size("2 * head_dim")
    32
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        values: Mapping[str, Expr],
        origin: str = "the config",
        *,
        one_expert: bool = False,
        zero_centered: bool = False,
    ) -> None:
        self.one_expert = one_expert
        self.zero_centered = zero_centered
        self._fields = fields
        self._values = values
        self._origin = origin
        self._open: set[str] = set()
        self._lookups = [0]  # Shared with the scopes of comprehensions, to bound their work too.
        self._asked: set[str] = set()  # Shared with every scope that `at` makes from this one.
        self._stacked = [0]  # Shared likewise.

    def at(self, **fields: Any) -> "Scope":
        """Return a copy of this scope with more fields, such as `layer`."""
        inner = Scope(
            {**self._fields, **fields},
            self._values,
            self._origin,
            one_expert=self.one_expert,
            zero_centered=self.zero_centered,
        )
        inner._asked, inner._stacked = self._asked, self._stacked
        return inner

    def count_stacked(self, count: int) -> None:
        """Count layers and their tensors, and refuse stacks that multiply to too many."""
        self._stacked[0] += count
        if self._stacked[0] > MOST_STACKED:
            raise UnshardError(
                f"the spec's stacks hold over {MOST_STACKED:,} layers and tensors besides their "
                "experts, the limit. Correct the spec or the config."
            )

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
        """Return the value of an expression."""
        try:
            return evaluate(expr, self.__getitem__, self._bound)
        except UnshardError:
            raise
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UnshardError(
                f"`{expr}` cannot be worked out from {self._origin}: {error}. Correct those fields."
            ) from None

    def size(self, expr: Expr, most: int = 1 << 31) -> int:
        """Return the value of an expression that must be a whole number from 1 to `most`."""
        value = self.value(expr)
        if type(value) is not int or not 0 < value <= most:
            raise UnshardError(
                f"`{expr}` is {value!r} in {self._origin}; it must be a whole number "
                f"from 1 to {most}."
            )
        return value

    def text(self, template: str) -> str:
        """Return a name with each `{expression}` replaced by its value."""
        return _PLACEHOLDER.sub(lambda found: str(self.value(found[1])), template)

    def experts(self) -> range:
        """Return the numbers of the experts to make links for."""
        count = self.size("num_experts", MOST_EXPERTS)
        return range(1 if self.one_expert else count)

    def _bound(self, name: str, value: Any) -> Lookup:
        inner = self.at(**{name: value})
        inner._open, inner._lookups = self._open, self._lookups
        return inner.__getitem__


def was_asked(scope: Scope, name: str) -> bool:
    """Return whether a name has been looked up in this scope, or in one related to it by `at`."""
    return name in scope._asked
