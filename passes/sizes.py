"""Decides conditions on dynamic sizes, by computing them for every size that the axes may have."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from qplan.data.inputs import Axis

Point = dict[sympy.Symbol, int]
MOST_POINTS = 2**23  # in one grid


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda number: function(number).astype(np.int64)


# By the name of sympy's or PyTorch's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(np.maximum),
    "Min": _folded(np.minimum),
    "And": _folded(np.logical_and),
    "Or": _folded(np.logical_or),
    "Not": np.logical_not,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "GreaterThan": np.greater_equal,
    "LessThan": np.less_equal,
    "StrictGreaterThan": np.greater,
    "StrictLessThan": np.less,
    "Abs": np.abs,
    "ToFloat": lambda number: number * 1.0,
    "TruncToInt": _whole(np.trunc),
    "RoundToInt": _whole(np.rint),
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "Pow": lambda base, power: base ** (power if np.all(power >= 0) else power * 1.0),
    **dict.fromkeys(("FloatPow", "PowByNatural"), np.power),
    **dict.fromkeys(("FloorToInt", "floor"), _whole(np.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _whole(np.ceil)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
}


class SizeGrid:
    """Every combination of some axes' sizes. Each axis lies along one dimension of its arrays."""

    def __init__(self, sizes: Mapping[sympy.Symbol, np.ndarray], complete: bool = True) -> None:
        self.sizes, self.complete = dict(sizes), complete  # it is incomplete if it only samples the axes
        self.shape = tuple(map(len, sizes.values()))
        self._columns = dict(zip(sizes, np.ix_(*sizes.values()), strict=True))

    def of(self, expression: Any) -> np.ndarray:
        """Its values. They broadcast to `shape`."""
        return values_of(expression, self._columns)

    def where(self, conditions: Iterable[Any]) -> np.ndarray:
        """Where they all hold."""
        mask = np.ones(self.shape, bool)
        for condition in conditions:
            mask &= self.of(condition)
        return mask

    def point(self, flat_index: int) -> Point:
        place = np.unravel_index(flat_index, self.shape)
        return {symbol: int(sizes[i]) for (symbol, sizes), i in zip(self.sizes.items(), place, strict=True)}


class Sizes:
    """The sizes that a model's dynamic axes may have, by each axis's symbol."""

    def __init__(self, axes: Mapping[sympy.Symbol, Axis]) -> None:
        self.axes = dict(axes)

    def always(self, condition: Any, given: Sequence[Any] = ()) -> bool:
        """Whether it is proved for all the sizes that meet the conditions `given`."""
        if isinstance(condition, bool):
            return condition
        grid = self.grid([condition, *given])
        return grid.complete and bool(np.all(grid.of(condition) | ~grid.where(given)))

    def count(self, expression: Any) -> int:
        """How many combinations of sizes it depends on."""
        return math.prod(len(self.axes[symbol].sizes) for symbol in expression.free_symbols)

    def grid(self, expressions: Collection[Any], near: Point | None = None, merged: bool = True) -> SizeGrid:
        """Every combination of the sizes of the axes that they name, or a sample if there are too many."""
        lines, complete = self._lines(expressions, MOST_POINTS, near, merged)
        while math.prod(map(len, lines.values())) > MOST_POINTS:
            longest, complete = max(lines, key=lambda symbol: len(lines[symbol])), False
            lines[longest] = _sampled(lines[longest], len(lines[longest]) // 2, _numbers_in(expressions))
        return SizeGrid(lines, complete)

    def lines(self, expressions: Collection[Any], most: int) -> dict[sympy.Symbol, np.ndarray]:
        """For each axis that they name, up to `most` sizes that they tell apart."""
        return self._lines(expressions, most, None, True)[0]

    def _lines(
        self, expressions: Collection[Any], most: int, near: Point | None, merged: bool
    ) -> tuple[dict[sympy.Symbol, np.ndarray], bool]:
        """The sizes of each axis that the expressions name, and whether those are all.

        `merged`: of the sizes that no expression can tell apart, such as 32 to 63 in `height // 32`, one is
        kept. `near`: each axis begins with the sizes nearest to that point's, and ends with 1.
        """
        parts = {part for each in expressions for part in _parts_of_one_axis(sympy.sympify(each))}
        lines, complete = {}, True
        for symbol, axis in self.axes.items():
            if not (own := [part for part in parts if symbol in part.free_symbols]):
                continue
            sizes = _sampled(axis.sizes, most, _numbers_in(expressions))
            complete &= len(sizes) == len(axis.sizes)
            if near:
                sizes = sizes[np.lexsort((abs(sizes - near[symbol]), sizes == 1))]
            lines[symbol] = _distinct(symbol, sizes, own) if merged and symbol not in own else sizes
        return lines, complete


def holds_at(condition: Any, point: Point) -> bool:
    return bool(value_at(condition, point))


def value_at(expression: Any, point: Point) -> Any:
    return values_of(expression, {symbol: np.asarray(size) for symbol, size in point.items()}).item()


def values_of(expression: Any, sizes: Mapping[sympy.Symbol, np.ndarray]) -> np.ndarray:
    """An expression or a condition, for arrays of sizes that broadcast together."""

    def visit(part: Any) -> Any:
        if part.is_Symbol:
            return sizes[part]
        if not part.args:
            return _number(part)
        if function := _FUNCTIONS.get(type(part).__name__):
            return function(*map(visit, part.args))
        symbols = sorted(part.free_symbols, key=str)

        def by_sympy(*numbers: int) -> Any:
            return _number(part.xreplace(dict(zip(symbols, map(sympy.Integer, numbers), strict=True))))

        return np.vectorize(by_sympy)(*map(sizes.get, symbols))

    with np.errstate(all="ignore"):
        return np.asarray(visit(sympy.sympify(expression, strict=True)))


def _number(atom: Any) -> Any:
    return np.asarray(bool(atom) if atom.is_Boolean else int(atom) if atom.is_Integer else float(atom))


def _numbers_in(expressions: Iterable[Any]) -> Iterator[int]:
    return (abs(int(number)) for each in expressions for number in sympy.sympify(each).atoms(sympy.Integer))


def _parts_of_one_axis(expression: Any) -> Iterator[Any]:
    """The largest parts that name only one axis."""
    if len(expression.free_symbols) == 1:
        yield expression
    else:
        for part in expression.args:
            yield from _parts_of_one_axis(part)


def _distinct(symbol: sympy.Symbol, sizes: np.ndarray, parts: Sequence[Any]) -> np.ndarray:
    """The first of each set of sizes for which all the parts are the same."""
    line, kinds = SizeGrid({symbol: sizes}), np.zeros(len(sizes), np.int64)
    for part in parts:
        values = np.unique(np.broadcast_to(line.of(part), sizes.shape), return_inverse=True)[1]
        _, firsts, kinds = np.unique(kinds * len(sizes) + values, return_index=True, return_inverse=True)
    return sizes[np.sort(firsts)]


def _sampled(sizes: range | np.ndarray, count: int, numbers: Iterable[int]) -> np.ndarray:
    """About `count` of them: both ends, those beside the `numbers`, and others at random."""
    if len(sizes) <= count:
        return np.arange(sizes.start, sizes.stop, sizes.step) if isinstance(sizes, range) else sizes
    ends = np.arange(max(1, count // 4))
    places = [ends, len(sizes) - 1 - ends, np.random.default_rng(0).integers(0, len(sizes), count // 2)]
    beside = [number + offset for number in numbers for offset in (-1, 0, 1)]
    if isinstance(sizes, range):
        places.append(np.array([sizes.index(size) for size in beside if size in sizes], np.int64))
        return sizes.start + sizes.step * np.unique(np.concatenate(places))
    places.append(np.flatnonzero(np.isin(sizes, beside))[: count // 4])
    return sizes[np.unique(np.concatenate(places))]
