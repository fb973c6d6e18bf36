"""Traces each path that a model's code takes over its sizes, and chooses the graph that serves them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from torch.export import ExportedProgram

from qplan.data.inputs import Input
from qplan.errors import QplanError, first_line
from qplan.passes.dynamic import advice
from qplan.passes.dynamic.conditions import Condition
from qplan.passes.dynamic.equivalence import Comparison
from qplan.passes.dynamic.export import Exporter
from qplan.passes.program import Program
from qplan.passes.refusals import (
    NO_CACHE,
    FixedSizeError,
    TraceWatch,
    UncachedError,
    cause_of,
    depends_on_values,
)
from qplan.passes.sizes import Point, Sizes, holds_at

_MOST_PATHS = 24
_COMPARED_SIZES = 4  # at which a path for a size of 1 is run, if its graph is another
_FIXING = {
    "number": "loops over {}, or needs a fixed number there; write it with tensor operators",
    "text": "makes text of {}, which the trace cannot follow; use the number itself",
    "key": "looks {} up in a set or a dict, which the trace cannot follow; use == or a list there",
}


@dataclass(frozen=True, eq=False)
class _Path:
    point: Point  # where it was traced
    conditions: Sequence[Condition]
    program: Program | None  # None where the model fails

    @property
    def ones(self) -> list[sympy.Symbol]:
        return [symbol for symbol, size in self.point.items() if size == 1]

    @property
    def region(self) -> list[Any]:
        """It holds where all these do."""
        return [*(sympy.Eq(symbol, 1) for symbol in self.ones), *(each.holds for each in self.conditions)]


@dataclass(frozen=True)
class Paths:
    """`convert` makes a program of what `exporter` gives."""

    place: str
    inputs: tuple[Input, ...]
    sizes: Sizes
    decoder: bool
    exporter: Exporter
    watch: TraceWatch
    convert: Callable[[ExportedProgram], Program]
    prove: Callable[[Program], object]  # raises if a decoder's program cannot be cached

    def general(self) -> Program:
        """The program for every size. Raises, with the sizes that would work, if there is none."""
        paths: list[_Path] = []
        start = self._start()
        point: Point | None = start
        while point is not None and len(paths) < _MOST_PATHS:
            paths.append(self._trace(point))
            point = self._uncovered(paths, start)
        served = {}
        for main in (path for path in paths if path.program and not path.ones):
            served[main] = [path for path in paths if path is main or self._serves(main, path)]
            if len(served[main]) == len(paths) and point is None:
                assert main.program
                return main.program
        if not served:
            raise QplanError(f"{self.place}: {cause_of(self._failure(start), self.watch, self.decoder)}")
        raise self._refusal(paths, served, point)

    def _start(self) -> Point:
        """Sizes that are unlikely to be special: unequal, odd, and large enough to stay above 1 inside."""
        point = {}
        for index, (symbol, axis) in enumerate(self.sizes.axes.items()):
            middle = 3 if self.decoder else min((axis.low + axis.high) // 2, 2 * axis.low + 256)
            point[symbol] = axis.at_most(max((middle | 1) + 2 * index * axis.step, 1 + axis.step))
        return point

    def _trace(self, point: Point) -> _Path:
        try:
            result, conditions = self.exporter.export(point)
        except FixedSizeError as error:
            raise QplanError(f"{self.place}: {self._fixed(error)}") from None
        if not isinstance(result, Exception):
            return _Path(point, conditions, self.convert(result))
        if isinstance(result, QplanError | UncachedError | MemoryError) or depends_on_values(result):
            raise result
        return _Path(point, conditions, None)

    def _uncovered(self, paths: Sequence[_Path], start: Point) -> Point | None:
        """The typical sizes come early, since the sizes that a refusal offers should include them."""
        typical = {symbol: axis.typical for symbol, axis in self.sizes.axes.items()}
        covered = any(all(holds_at(each, typical) for each in path.region) for path in paths)
        if not covered and 1 not in typical.values():
            return typical
        grid = self.sizes.grid([each for path in paths for each in path.region], near=start)
        left = np.flatnonzero(~np.any([grid.where(path.region) for path in paths], axis=0))
        return start | grid.point(left[0]) if left.size else None

    def _serves(self, main: _Path, path: _Path) -> bool:
        if main.program is None or path.program is None:
            return False
        comparison = Comparison(main.program, path.program, self.sizes, path.region, path.point)
        if comparison.is_proved():
            return True
        # Models often have a shorter way for one item or one token, such as attention with no mask.
        if not path.ones:
            return False
        grid = self.sizes.grid(path.region, merged=False)
        inside = np.flatnonzero(grid.where(path.region))
        picked = inside[np.linspace(0, len(inside) - 1, _COMPARED_SIZES).astype(int)]
        points = {tuple(each.items()): each for each in (path.point | grid.point(at) for at in picked)}
        return all(comparison.agrees_at(each, hard=not index) for index, each in enumerate(points.values()))

    def _failure(self, point: Point) -> Exception:
        """PyTorch's own, which has numbers in it, if the model fails at those fixed sizes too."""
        result = self.exporter.export(point, fixed=True)[0]
        result = result if isinstance(result, Exception) else self.exporter.export(point)[0]
        assert isinstance(result, Exception)
        return result

    def _refusal(
        self, paths: list[_Path], served: dict[_Path, list[_Path]], left: Point | None
    ) -> QplanError:
        grid = self.sizes.grid([each for path in paths for each in path.region], merged=False)
        axes = [self.sizes.axes[symbol] for symbol in grid.sizes]
        masks = {path: grid.where(path.region) for path in paths}
        offers = {
            main: advice.widest(np.any([masks[path] for path in own], axis=0), axes, [*grid.sizes.values()])
            for main, own in served.items()
        }

        def merit(main: _Path) -> tuple[bool, int]:
            ranges = offers[main]
            return self.decoder and ranges.get("tokens", [2])[0] == 2, math.prod(map(len, ranges.values()))

        main = max(offers, key=merit)
        if self.decoder and main.program:  # a shorter context is no cure for a scan in chunks
            self.prove(main.program)
        odd = next((path for path in paths if path not in served[main]), None)
        point = odd.point if odd else left
        assert point is not None
        sizes = ", ".join(f"{self.sizes.axes[symbol].name}={point[symbol]}" for symbol in grid.sizes)
        if odd and odd.program is None:
            error = self._failure(point)
            cause = f"{self.watch.place(error)} fails for {sizes}: {first_line(error)}"
        elif odd:
            cause = f"{_parting(main, served[main], point)} computes something else for {sizes}"
            cause += ", and a bundle has one graph for all sizes"
        else:
            cause = f"its code takes more than {_MOST_PATHS} paths over these sizes, as in"
            cause += f" {_parting(main, [], point)} for {sizes}"
        return QplanError(f"{self.place}: {cause}; {self._cure(offers[main])}")

    def _cure(self, ranges: dict[str, range]) -> str:
        if not self.decoder:
            return f"these sizes work: {advice.as_options(self.inputs, ranges)}"
        if any(sizes[0] > 2 or sizes.step > 1 or len(sizes) == 1 for sizes in ranges.values()):
            return NO_CACHE
        return f"set workload.max_context to at most {min(sizes[-1] for sizes in ranges.values())}"

    def _fixed(self, error: FixedSizeError) -> str:
        if self.decoder:
            line = error.place.removeprefix(error.module)
            return f"{error.module} loops over its tokens or needs a fixed number{line}; {NO_CACHE}"
        axes = [axis for axis in self.sizes.axes.values() if axis.name in error.axes]
        ranges = {axis.name: range(axis.typical, axis.typical + 1) for axis in axes}
        cause = _FIXING[error.use].format(" and ".join(error.axes))
        return f"{error.place} {cause}, or fix the size: {advice.as_options(self.inputs, ranges)}"


def _parting(main: _Path, served: Sequence[_Path], point: Point) -> str:
    """Where the code leaves the main path at that point, other than for a path that does no harm."""
    broken = [each for each in main.conditions if not holds_at(each.holds, point)]
    harmful = [each for each in broken if all(holds_at(each.holds, path.point) for path in served)]
    return (harmful or broken)[0].place if broken else "the model"
