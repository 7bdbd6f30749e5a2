"""The immutable containers that specs are made of."""

from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict

V = TypeVar("V")


class Data(BaseModel):
    """An immutable pydantic model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class FrozenDict(dict[str, Any]):
    """A dict that cannot be changed, so that a spec can be shared and hashed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a spec is frozen; use derive() to make a changed one")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def __copy__(self) -> "FrozenDict":
        return self


Table = Annotated[dict[str, V], AfterValidator(FrozenDict)]
"""A field that is written as a dict and stored as a `FrozenDict`."""
EMPTY = FrozenDict()
