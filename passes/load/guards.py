"""Checks that an exported program holds for every size that its bundle will accept.

A program exported with `Dim.AUTO` records the branches that it took as guards: `L['x'].size()[0] != 10`.
"""

import ast
import itertools
import math
import re
from collections.abc import Iterable

from qplan.data.inputs import Axis, Input, axes_of
from qplan.errors import QplanError

_SIZE = re.compile(r"L((?:\[(?:'\w+'|\d+)\])+)\.size\(\)\[(\d+)\]")
_ARITHMETIC = (
    *(ast.Expression, ast.Load, ast.Name, ast.Call, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
)
_MOST_CASES = 1_000_000


def check_guards(guards: Iterable[str], inputs: tuple[Input, ...], place: str) -> None:
    for guard in guards if axes_of(inputs) else ():
        condition = f"{place}: it was exported on the condition {guard[:200]}"
        try:
            failure = _counterexample(guard, inputs)
        except (LookupError, SyntaxError, ValueError, ArithmeticError, NameError, TypeError) as error:
            raise QplanError(
                f"{condition}, which qplan cannot check; export it with fixed sizes or named Dims"
            ) from error
        if failure is not None:
            raise QplanError(f"{condition}, which fails for {failure}; narrow the range with --input")


def _counterexample(guard: str, inputs: tuple[Input, ...]) -> str | None:
    shapes = {spec.name: spec.shape for spec in inputs}
    axes: dict[Axis, str] = {}

    def variable(match: re.Match[str]) -> str:
        dim = shapes["_".join(re.findall(r"\w+", match[1])).lower()][int(match[2])]  # as torch names an input
        return axes.setdefault(dim, f"axis{len(axes)}") if isinstance(dim, Axis) else str(dim)

    tree = ast.parse(_SIZE.sub(variable, guard), mode="eval")
    ranges = [range(axis.low, axis.high + 1) for axis in axes]
    # The text comes from the file, so it is run only if it is whole-number arithmetic.
    plain = all(
        isinstance(node, _ARITHMETIC) or (isinstance(node, ast.Constant) and isinstance(node.value, int))
        for node in ast.walk(tree)
    )
    if not plain or math.prod(map(len, ranges)) > _MOST_CASES:
        raise ValueError(guard)
    code, functions = compile(tree, "<guard>", "eval"), {"__builtins__": {"min": min, "max": max}}
    for sizes in itertools.product(*ranges):
        if not eval(code, functions, dict(zip(axes.values(), sizes, strict=True))):
            return ", ".join(f"{axis.name}={size}" for axis, size in zip(axes, sizes, strict=True))
    return None
