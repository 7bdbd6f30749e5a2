"""Expressions over config fields: Python's syntax, with nothing that reaches outside."""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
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
_FUNCTIONS: dict[str, Callable[..., Any]] = {"int": int, "len": len, "max": max, "min": min}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Call, ast.IfExp, ast.Compare, ast.BinOp),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, *_ARITHMETIC, *_COMPARISONS),
)
_LONGEST = 400


@lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise ValueError(f"an expression has at most {_LONGEST} characters; name its parts")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"{text!r} is not an expression") from None
    for node in ast.walk(tree):
        foreign = isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS
        if foreign or not isinstance(node, _SYNTAX):
            raise ValueError(
                f"{text!r} may hold only names, literals, arithmetic, comparisons, and, or, not, "
                f"if-else and {', '.join(_FUNCTIONS)}"
            )
    return tree


def _checked(expr: bool | int | float | str) -> bool | int | float | str:
    if isinstance(expr, str):
        _parse(expr)
    return expr


Expr = Annotated[bool | int | float | str, AfterValidator(_checked)]
"""A literal, or text such as `"hidden_size // num_attention_heads"`."""


def evaluate(expr: Expr, lookup: Callable[[str], Any]) -> Any:
    return _value(_parse(expr), lookup) if isinstance(expr, str) else expr


def _value(node: ast.expr, lookup: Callable[[str], Any]) -> Any:
    match node:
        case ast.Name(id=name):
            return lookup(name)
        case ast.Constant(value=value):
            return value
        case ast.BinOp(left=left, op=op, right=right):
            operands = _value(left, lookup), _value(right, lookup)
            if not all(isinstance(operand, int | float) for operand in operands):
                raise TypeError("{!r} and {!r} are not both numbers".format(*operands))
            return _ARITHMETIC[type(op)](*operands)
        case ast.BoolOp(op=logic, values=parts):
            for part in parts:
                result = _value(part, lookup)
                if bool(result) == isinstance(logic, ast.Or):
                    break
            return result
        case ast.UnaryOp(op=sign, operand=operand):
            result = _value(operand, lookup)
            return not result if isinstance(sign, ast.Not) else -result
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _value(body if _value(test, lookup) else otherwise, lookup)
        case ast.Compare(left=left, ops=ops, comparators=rest):
            terms = [_value(term, lookup) for term in (left, *rest)]
            return all(_COMPARISONS[type(op)](a, b) for op, a, b in zip(ops, terms, terms[1:]))
        case ast.List(elts=items):
            return [_value(item, lookup) for item in items]
        case ast.Call(func=ast.Name(id=name), args=args):
            return _FUNCTIONS[name](*(_value(arg, lookup) for arg in args))
    raise AssertionError(node)
