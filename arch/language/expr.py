"""Expressions over config fields.

They use a small part of Python's syntax. A spec file is untrusted input, so an expression cannot
import, call a method, or take unbounded time or memory.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from math import isqrt
from typing import Annotated, Any

from pydantic import AfterValidator

Lookup = Callable[[str], Any]
MOST_LAYERS = 1 << 11
MOST_CHARACTERS = 400
_LARGEST = 1 << 128
_HIGHEST_POWER = 16
_LARGEST_PRIME = 1 << 28


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > _HIGHEST_POWER or base < 0:
        raise ValueError(f"a power needs a base from 0 up, and an exponent to {_HIGHEST_POWER}")
    return base**exponent


def _range(count: int) -> list[int]:
    if count > MOST_LAYERS:
        raise ValueError(f"{count:,} is over {MOST_LAYERS:,}, the limit")
    return list(range(count))


def _primes(start: int, count: int) -> list[int]:
    """Return the first `count` primes from `start` on. Hash tables have such sizes."""
    if not (type(start) is type(count) is int and start <= _LARGEST_PRIME and count <= 512):
        raise ValueError(f"primes() gives up to 512 primes, from at most {_LARGEST_PRIME:,} on")
    found = [start - 1]
    for _ in range(count):
        found.append(_next_prime(found[-1]))
    return found[1:]


@lru_cache(maxsize=4096)
def _next_prime(number: int) -> int:
    number = max(number + 1, 2)
    while any(number % factor == 0 for factor in range(2, isqrt(number) + 1)):
        number += 1
    return number


def _numbers(listed: int | str | list[int]) -> list[int]:
    """Return as a list what a config gives as one integer, a list, or text with commas."""
    items = listed if isinstance(listed, list) else str(listed).split(",")
    return [int(item) for item in items if str(item).strip()]


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "len": len,
    "max": max,
    "min": min,
    "numbers": _numbers,
    "primes": _primes,
    "range": _range,
    "sum": lambda numbers: sum(numbers),  # With a start value, `sum` could also join lists.
}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.Store, ast.List, ast.Dict, ast.Call, ast.IfExp),
    *(ast.Attribute, ast.Subscript, ast.ListComp, ast.comprehension, ast.Compare, ast.BinOp),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, *_ARITHMETIC, *_COMPARISONS),
)


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=function):
            return getattr(function, "id", "") in _FUNCTIONS
        case ast.Attribute(attr=field):
            return not field.startswith("__")
        case ast.Dict(keys=keys):
            return all(isinstance(key, ast.Constant) for key in keys)
        case ast.ListComp(generators=loops):
            return len(loops) == 1 and isinstance(loops[0].target, ast.Name)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(exponent))):
            return exponent <= _HIGHEST_POWER
    return isinstance(node, _SYNTAX)


@lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    """Parse an expression, and refuse any syntax that is not allowed."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"an expression has at most {MOST_CHARACTERS} characters; name its parts")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"{text!r} is not an expression") from None
    if not all(map(_is_allowed, ast.walk(tree))):
        raise ValueError(
            f"{text!r} may hold only names, literals, fields, subscripts, arithmetic, small "
            f"powers, comparisons, and, or, not, if-else, a list comprehension and "
            f"{', '.join(_FUNCTIONS)}"
        )
    return tree


def _checked(expr: bool | int | float | str) -> bool | int | float | str:
    if isinstance(expr, str):
        _parse(expr)
    return expr


Expr = Annotated[bool | int | float | str, AfterValidator(_checked)]
"""A literal, or an expression as text, such as `"hidden_size // num_attention_heads"`."""


def evaluate(expr: Expr, lookup: Lookup, bind: Callable[[str, Any], Lookup]) -> Any:
    """Return the value of an expression.

    Args:
        expr: The expression.
        lookup: Returns the value of a name.
        bind: Takes a comprehension's variable and its value, and returns a lookup that knows both.
    """

    def value(node: ast.expr, lookup: Lookup) -> Any:
        match node:
            case ast.Name(id=name):
                return lookup(name)
            case ast.Constant(value=constant):
                return constant
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(op, value(left, lookup), value(right, lookup))
            case ast.BoolOp(op=logic, values=parts):
                for part in parts:
                    result = value(part, lookup)
                    if bool(result) == isinstance(logic, ast.Or):
                        break
                return result
            case ast.UnaryOp(op=sign, operand=operand):
                result = value(operand, lookup)
                return not result if isinstance(sign, ast.Not) else -result
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return value(body if value(test, lookup) else otherwise, lookup)
            case ast.Compare(left=left, ops=ops, comparators=rest):
                terms = [value(term, lookup) for term in (left, *rest)]
                return all(_COMPARISONS[type(op)](a, b) for op, a, b in zip(ops, terms, terms[1:]))
            case ast.Attribute(value=whole, attr=field):
                return _item(value(whole, lookup), field)
            case ast.Subscript(value=whole, slice=index):
                return _item(value(whole, lookup), value(index, lookup))
            case ast.List(elts=items):
                return [value(item, lookup) for item in items]
            case ast.Dict(keys=keys, values=items):
                return {k and value(k, lookup): value(v, lookup) for k, v in zip(keys, items)}
            case ast.ListComp(elt=item, generators=[loop]):
                assert isinstance(loop.target, ast.Name)
                if lookup is not outermost:
                    raise ValueError("one comprehension is inside another")
                turns = (bind(loop.target.id, each) for each in value(loop.iter, lookup))
                return [value(item, at) for at in turns if all(value(c, at) for c in loop.ifs)]
            case ast.Call(func=ast.Name(id=name), args=args):
                return _FUNCTIONS[name](*(value(arg, lookup) for arg in args))
        raise AssertionError(node)

    outermost = lookup
    return value(_parse(expr), lookup) if isinstance(expr, str) else expr


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise TypeError(f"{left!r} and {right!r} are not both numbers")
    result = _ARITHMETIC[type(op)](left, right)
    if type(result) is int and abs(result) > _LARGEST:
        raise OverflowError("the result is too large")
    return result


def _item(whole: Any, index: Any) -> Any:
    """Return `whole[index]`, or `None` if the item is absent, so that `or` can give a default."""
    if isinstance(whole, Mapping):
        # JSON stores integer keys as text, and transformers pads that text with zeros.
        numbered = (item for key, item in whole.items() if str(key).isdigit() and int(key) == index)
        return next(numbered, None) if type(index) is int else whole.get(index)
    return whole[index] if whole is not None and -len(whole) <= index < len(whole) else None
