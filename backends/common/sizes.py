"""Evaluates the expression of a dynamic dimension in a back end's own terms."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from qplan.errors import QplanError

T = TypeVar("T")
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.FloorDiv: "FloorDiv", ast.Mod: "Mod"}
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name.lower()) for name in _OPERATORS.values()},
    "Min": min,
    "Max": max,
}


def at(dim: int | str, axes: Mapping[str, int]) -> int:
    return evaluate(dim, axes, int, lambda name, left, right: _ON_NUMBERS[name](left, right))


def evaluate(
    dim: int | str, axes: Mapping[str, T], number: Callable[[int], T], apply: Callable[[str, T, T], T]
) -> T:
    """`apply` is given one of Add, Sub, Mul, FloorDiv, Mod, Min and Max."""

    def visit(node: ast.expr) -> T:
        match node:
            case ast.Constant(int(value)):
                return number(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return number(-value)
            case ast.UnaryOp(ast.USub(), operand):
                return apply("Sub", number(0), visit(operand))
            case ast.Name(name):
                return axes[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], visit(left), visit(right))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power > 0:
                return functools.reduce(functools.partial(apply, "Mul"), [visit(base)] * power)
            case ast.Call(ast.Name("min" | "max" as name), operands):
                return functools.reduce(functools.partial(apply, name.title()), map(visit, operands))
        names = sorted(axes.keys() & set(re.findall(r"\w+", str(dim)))) or ["the inputs' sizes"]
        raise QplanError(
            f"it computes a size or a scale from {' and '.join(names)} in floating point, which an engine"
            " could round another way; use whole-number arithmetic there, or fix that size with --input"
        )

    return visit(ast.parse(str(dim), mode="eval").body)
