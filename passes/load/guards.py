"""Checks that an exported program holds for every size that its bundle will accept.

A program exported with `Dim.AUTO` records the branches that it took as guards: `L['x'].size()[0] != 10`.
"""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy import functions

from qplan.data.inputs import Axis, Input, axes_of
from qplan.errors import QplanError
from qplan.passes.dynamic import advice
from qplan.passes.dynamic.conditions import sizes_of

_SIZE = re.compile(r"L((?:\[(?:'\w+'|\d+)\])+)\.size\(\)\[(\d+)\]")
_LONGEST_GUARD, _HIGHEST_POWER = 10_000, 8
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{
        ast.Add: sympy.Add,
        ast.Mult: sympy.Mul,
        ast.FloorDiv: functions.FloorDiv,
        ast.Mod: functions.PythonMod,
    },
    **{ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt},
    **{ast.GtE: sympy.Ge, ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not},
    ast.Div: functions.FloatTrueDiv,
    ast.Sub: lambda a, b, evaluate: sympy.Add(a, -b, evaluate=evaluate),
    ast.USub: lambda a, evaluate: sympy.Mul(-1, a, evaluate=evaluate),
}
_CALLS: dict[str, Callable[..., Any]] = {
    **{"min": sympy.Min, "max": sympy.Max, "abs": sympy.Abs, "round": functions.RoundToInt},
    **{
        "math.trunc": functions.TruncToInt,
        "math.floor": functions.FloorToInt,
        "math.ceil": functions.CeilToInt,
    },
    "torch.sym_float": functions.ToFloat,
}


def check_guards(guards: Iterable[str], inputs: tuple[Input, ...], place: str) -> None:
    """Raises, with the sizes that would work, unless every guard holds for all the sizes of `inputs`."""
    sizes = sizes_of(axes_of(inputs))
    symbols = {axis: symbol for symbol, axis in sizes.axes.items()}
    try:
        conditions = [_parsed(guard, inputs, symbols) for guard in guards] if symbols else []
        broken = [condition for condition in conditions if not sizes.always(condition)]
        grid = sizes.grid(broken, merged=False)
        works = grid.where(broken)
    except (LookupError, SyntaxError, ValueError, ArithmeticError, TypeError, RecursionError) as error:
        raise QplanError(
            f"{place}: it was exported on a condition that qplan cannot check;"
            " export it with fixed sizes or named Dims"
        ) from error
    if works.all():
        return
    axes = [sizes.axes[symbol] for symbol in grid.sizes]
    failure = ", ".join(f"{sizes.axes[s].name}={n}" for s, n in grid.point(int(np.argmin(works))).items())
    cure = "give the module itself, which qplan traces for every size"
    if axes and works.any():
        ranges = advice.widest(works, axes, [*grid.sizes.values()])
        cure += f", or use these sizes: {advice.as_options(inputs, ranges)}"
    raise QplanError(
        f"{place}: it was exported on a condition that fails for {failure or 'its sizes'}; {cure}"
    )


def _parsed(guard: str, inputs: tuple[Input, ...], symbols: Mapping[Axis, sympy.Symbol]) -> Any:
    """A guard as arithmetic. Its text comes from the file, so it is never run."""
    shapes = {spec.name: spec.shape for spec in inputs}
    names = {str(symbol): symbol for symbol in symbols.values()}

    def variable(match: re.Match[str]) -> str:
        dim = shapes["_".join(re.findall(r"\w+", match[1])).lower()][int(match[2])]  # as torch names an input
        return str(symbols[dim] if isinstance(dim, Axis) else dim)

    def apply(function: Callable[..., Any], *operands: ast.expr) -> Any:
        return function(*map(visit, operands), evaluate=False)

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return sympy.sympify(number, strict=True)
            case ast.Name(name):
                return names[name]
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power)) as exponent) if (
                0 <= power <= _HIGHEST_POWER
            ):
                return apply(sympy.Pow, base, exponent)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand):
                return apply(_OPERATORS[type(op)], operand)
            case ast.BoolOp(op, operands):
                return apply(_OPERATORS[type(op)], *operands)
            case ast.Call(function, operands, []):
                return apply(_CALLS[ast.unparse(function)], *operands)
        raise ValueError(guard)

    if len(guard) > _LONGEST_GUARD:
        raise ValueError(guard)
    return visit(ast.parse(_SIZE.sub(variable, guard), mode="eval").body)
