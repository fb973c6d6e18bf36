"""The inputs on which the phase `forward` is verified: random ones at many sizes, and hard ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest

import numpy as np
import sympy
import torch

from qplan.data.inputs import axes_of
from qplan.errors import QplanError
from qplan.passes.canonical.lookups import computed_indices
from qplan.passes.cost_rules import bytes_of, flops_of
from qplan.passes.eager import Case, answerable
from qplan.passes.model import Model
from qplan.passes.program import Program, byte_size, is_constant, shape, size_arguments, value
from qplan.passes.sizes import value_at
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import Manifest
from qplan.runtime.inputs import feeds

Point = Mapping[str, int]
# Work is counted, and never timed, so that every machine verifies the same cases. Its unit is a FLOP.
_BYTE_WORK, _OPERATOR_WORK, _PASS_WORK = 4, 1e6, 2e7
_SWEEP_WORK, _HARD_WORK, _OWN_WORK = 4e10, 2e10, 4e10
_MOST_SIZES = 1024  # of an axis
# From normal random numbers. A large model gets only the first few.
_HARD_FLOATS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "values of mean 1000": lambda x: x + 1000,
    "zeros": np.zeros_like,
    "ties and zeros of both signs": np.round,
    "large values": lambda x: x * 1000,
    "tiny values": lambda x: x * 1e-6,
    "a constant": lambda x: np.full_like(x, 3.3),
    "negative values": lambda x: -20 * np.abs(x),
}


class Cases:
    """Makes up a program's inputs. `passes` is what a case costs, in multiples of an fp32 bundle's."""

    def __init__(self, model: Model, program: Program, contents: Manifest, passes: int = 1) -> None:
        self._model, self._program, self._contents, self._passes = model, program, contents, passes
        self._axes = axes = axes_of(program.inputs)
        self._least = {name: axis.low for name, axis in axes.items()}
        self._small = {
            name: axis.at_most(axis.low + (2 + index) * axis.step)
            for index, (name, axis) in enumerate(axes.items())
        }
        self._usual = [
            feeds.typical_sizes(contents),
            self._least,
            *({**self._least, name: axis.high} for name, axis in axes.items()),
        ]
        self._steps = [n for n in program.graph.nodes if n.op == "call_function" and not is_constant(n)]
        terms = ((flops_of(node) or 0, _BYTE_WORK * bytes_of(node, byte_size)) for node in self._steps)
        self._work = sympy.Add(*chain(*terms), _PASS_WORK + _OPERATOR_WORK * len(self._steps))

    def usual(self) -> Iterator[Case]:
        """At small, typical and least sizes, and with each axis at its largest."""
        # Even where no size varies there are two, since a second input shows up a value that tracing froze.
        for seed, sizes in enumerate([self._small, *{tuple(x.items()): x for x in self._usual}.values()]):
            arrays, expected = answerable(self._model, feeds.sample(self._contents, sizes, seed))
            yield arrays, expected

        # Samples of an integer with no known range are 0 or 1, which would hide an overflow in a hash.
        hashed = computed_indices(self._program) - {spec.name for spec in self._contents.inputs if spec.limit}
        wide = {
            name: np.random.default_rng(0).integers(2**23, 2**24, array.shape, array.dtype)
            for name, array in arrays.items()
            if name in hashed and array.dtype.kind == "i"
        }
        try:
            case = answerable(self._model, arrays | wide) if wide else None
        except QplanError:  # the model takes no such values
            return
        if case:
            yield case

    def swept(self, suspects: Sequence[Point]) -> Iterator[Case]:
        """At the `suspects`, and at every other size of each axis, within a fixed amount of work."""
        for point in suspects:
            yield answerable(self._model, feeds.sample(self._contents, {**self._small, **point}))
        seen, left = {tuple(point.items()) for point in (self._small, *self._usual)}, _SWEEP_WORK
        for seed, point in enumerate(self._points(), start=len(seen) + 1):
            if tuple(point.items()) not in seen and (work := self._work_at(point)) <= left:
                seen.add(tuple(point.items()))
                left -= work
                yield answerable(self._model, feeds.sample(self._contents, point, seed))

    def hard(self) -> Iterator[tuple[str, Arrays]]:
        """Each kind's name, and its inputs. Integers with a known range stand at its ends, or repeat."""
        count = max(1, int(_HARD_WORK // self._work_at(self._small)))
        seen = set()
        for index, (kind, harden) in enumerate(list(_HARD_FLOATS.items())[:count]):
            arrays = feeds.sample(self._contents, self._small, index)
            for spec in self._contents.inputs:
                array, top = arrays[spec.name], (spec.limit or (256 if spec.dtype == "uint8" else 2)) - 1
                whole = (np.full_like(array, top), np.zeros_like(array), array % 2 * top)[index % 3]
                arrays[spec.name] = np.asarray(
                    harden(array) if spec.dtype == "float32" else whole, spec.dtype
                )
            floats = any(spec.dtype == "float32" for spec in self._contents.inputs)
            if (key := b"".join(array.tobytes() for array in arrays.values())) not in seen:
                seen.add(key)
                yield kind if floats else "the ends of the integers' range", arrays

    def afforded(self, given: list[Arrays]) -> list[Arrays]:
        """As many of the user's as a fixed amount of work allows, evenly spread."""
        work = self._work_at(feeds.typical_sizes(self._contents))
        count = min(len(given), max(1, int(_OWN_WORK // work)))
        return [given[index * len(given) // count] for index in range(count)]

    def _points(self) -> Iterator[Point]:
        """Each axis at 1 alone; then all of them through their sizes at once, each in an order of its own."""
        yield from ({**self._small, name: axis.low} for name, axis in self._axes.items())
        orders = [self._order(name, seed) for seed, name in enumerate(self._axes)]
        for sizes in zip_longest(*orders):
            yield {name: size or self._small[name] for name, size in zip(self._axes, sizes, strict=True)}

    def _order(self, name: str, seed: int) -> list[int]:
        """The sizes at which one inside the model turns 0 or 1, or stops growing; then the rest, shuffled."""
        span, symbol = self._axes[name].sizes, self._program.symbol(name)
        picked = np.random.default_rng(seed).choice(len(span), min(len(span), _MOST_SIZES), replace=False)
        dims = {d for n in self._steps if isinstance(value(n), torch.Tensor) for d in shape(n)}
        dims |= {size for node in self._steps for size in size_arguments(node)}
        grid, edges = self._program.sizes.grid([symbol]), set()
        for dim in (dim for dim in dims if not isinstance(dim, int) and dim.free_symbols == {symbol}):
            values = grid.of(dim)
            for state in (np.clip(values, 0, 2), values == values[-1]):
                first = np.flatnonzero(state[1:] != state[:-1])[:2]
                edges.update(grid.sizes[symbol][np.concatenate([first, first + 1])].tolist())
        return list(dict.fromkeys([*sorted(edges), *(span[index] for index in picked)]))

    def _work_at(self, point: Point) -> float:
        sizes = {symbol: point[name] for symbol, name in self._program.axis_names.items()}
        return self._passes * value_at(self._work, sizes)
