"""Writes a dynamic size for a back end: in whole-number arithmetic, and in one way for sizes that are equal.

An engine that infers shapes cannot tell that `2 * (height // 2)` is `height`, for a height in steps of 32.
"""

import functools
from fractions import Fraction
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from qplan.passes.program import Dim, Program, expression
from qplan.passes.sizes import SizeGrid, Sizes

_PROBES = 8  # sizes at which expressions are told apart quickly
_MOST_CORRECTIONS = 64
_LARGEST_DENOMINATOR = 10_000
_DIVISIONS = (functions.IntTrueDiv, functions.FloatTrueDiv)
_EXTREMES = (functions.Min, functions.Max)
_ROUNDINGS = {
    **dict.fromkeys((functions.TruncToInt, functions.FloorToInt), lambda a, b: functions.FloorDiv(a, b)),
    functions.CeilToInt: lambda a, b: functions.FloorDiv(a + b - 1, b),
    functions.RoundToInt: lambda a, b: functions.FloorDiv(2 * a + b, 2 * b),
}


class Spelling:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._names = {s: sympy.Symbol(name, **s.assumptions0) for s, name in program.axis_names.items()}
        self._written: dict[Any, int | str] = {}

    def of(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        if size not in self._written:
            plain = (
                self._simplest(size) if size.is_integer and size.atoms(sympy.Function, *_EXTREMES) else size
            )
            plain = in_whole_numbers(plain, self._program.sizes)
            self._written[size] = (
                int(plain) if plain.is_Integer else str(PythonPrinter().doprint(plain.xreplace(self._names)))
            )
        return self._written[size]

    def _simplest(self, size: Any) -> Any:
        """Of the program's sizes that always equal it."""
        sizes, key = self._program.sizes, self._key(size)
        for other in self._known.get(key, ()):
            if other == size or sizes.always(sympy.Eq(size, other, evaluate=False)):
                return other
        self._known.setdefault(key, []).append(size)
        return size

    @functools.cached_property
    def _known(self) -> dict[Any, list[Any]]:
        results = pytree.tree_leaves([node.meta.get("val") for node in self._program.graph.nodes])
        dims = {expression(size) for x in results if isinstance(x, torch.Tensor) for size in x.shape}
        known: dict[Any, list[Any]] = {}
        for dim in sorted((dim for dim in dims if not isinstance(dim, int)), key=_complexity):
            known.setdefault(self._key(dim), []).append(dim)
        return known

    def _key(self, size: Any) -> Any:
        """Equal for equal sizes of the same axes. A stage knows only the axes that its sizes name."""
        symbols = sorted(size.free_symbols, key=str)
        spans = [self._program.sizes.axes[symbol].sizes for symbol in symbols]
        count = _PROBES if len(symbols) < 3 else 2
        picked = [
            np.array([span[(len(span) - 1) * at // (count - 1)] for at in range(count)]) for span in spans
        ]
        return *symbols, SizeGrid(dict(zip(symbols, picked, strict=True))).of(size).tobytes()


def in_whole_numbers(size: Any, sizes: Sizes) -> Any:
    """`int(1.5 * n)` as `3 * n // 2`, with the same values. What has no such form stays as it is."""
    if not size.has(*_ROUNDINGS):
        return size
    size = size.func(*(in_whole_numbers(part, sizes) for part in size.args))
    if type(size) not in _ROUNDINGS:
        return size
    top, bottom = sympy.fraction(sympy.together(_exact(size.args[0])))
    if not (top.is_integer and bottom.is_integer):
        return size
    whole = _ROUNDINGS[type(size)](sympy.expand(top), sympy.expand(bottom))
    if sizes.always(sympy.Eq(size, whole, evaluate=False)):
        return whole
    # Floats round: 0.7 * 90 is just under 63.
    grid = sizes.grid([size], merged=False)
    errors = np.broadcast_to(grid.of(size) - grid.of(whole), grid.shape)
    if len(grid.shape) > 1 or not grid.complete or np.count_nonzero(errors) > _MOST_CORRECTIONS:
        return size
    ((symbol, column),) = grid.sizes.items()
    for at, error in zip(column[errors != 0].tolist(), errors[errors != 0].tolist(), strict=True):
        whole += error * functions.Max(0, 1 - functions.Max(symbol - at, at - symbol))
    return whole


def _exact(number: Any) -> Any:
    if number.is_Float:
        return sympy.Rational(Fraction(float(number)).limit_denominator(_LARGEST_DENOMINATOR))
    if isinstance(number, functions.ToFloat):
        return number.args[0]
    if isinstance(number, _DIVISIONS):
        return _exact(number.args[0]) / _exact(number.args[1])
    return number.func(*map(_exact, number.args)) if number.is_Add or number.is_Mul else number


def _complexity(size: Any) -> tuple[bool, int, str]:
    return size.has(*_ROUNDINGS), sum(1 for _ in sympy.preorder_traversal(size)), str(size)
