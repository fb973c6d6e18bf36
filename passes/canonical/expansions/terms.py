"""Tensors of a program, with Python's operators, so that an expansion reads like its formula.

Each method adds one of the few operators that every engine computes exactly. Nothing is promoted: operands
have one type. Shapes are stated and not inferred, since inference would decide on a dynamic size by example.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from qplan.errors import QplanError
from qplan.passes.canonical import lookups
from qplan.passes.canonical.expansions.hazards import Hazard
from qplan.passes.canonical.rewrite import Rewrite
from qplan.passes.ops import aten
from qplan.passes.program import Program, expression, is_constant, origin, value

Size = Any  # an int, or a SymInt
# Takes a call's arguments in its schema's order, and gives its results. None leaves the call as it is.
Expansion = Callable[..., Any]


def is_static(*sizes: Size) -> bool:
    return all(isinstance(expression(size), int) for size in sizes)


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal whatever the inputs' sizes are."""
    return bool(expression(first) == expression(second))


class Site(Rewrite):
    """The call that is being expanded."""

    def __init__(self, program: Program, node: Node, hazard: Hazard = Hazard.NONE) -> None:
        super().__init__(program, node)
        self.node, self.autoregressive = node, program.autoregressive
        self._empties: dict[tuple[Any, ...], Any] = {}
        self.hazard = hazard  # the worst of its operands'

    @property
    def result(self) -> Any:
        """The fake tensor of its first result."""
        results = value(self.node)
        return results[0] if isinstance(results, tuple | list) else results

    def empty(self, sizes: Sequence[Size], dtype: torch.dtype) -> Any:
        """A fake tensor. Nodes of one type and shape share it, since making one is most of a node's cost."""
        if (key := (dtype, *map(expression, sizes))) not in self._empties:
            with self._fake, self._fake.shape_env.suppress_guards():
                self._empties[key] = torch.empty(list(sizes), dtype=dtype)
        return self._empties[key]

    def term(self, target: Any, sizes: Sequence[Size], kind: torch.dtype, *args: Any, **kwargs: Any) -> Term:
        return Term(self, self.call(target, *nodes_in(args), result=self.empty(sizes, kind), **kwargs))

    def inferred(self, target: Any, *args: Any, **kwargs: Any) -> Term:
        """Any operator, with PyTorch's own shape: for constants, which PyTorch computes."""
        return Term(self, self.call(target, *nodes_in(args), **kwargs))

    def full(self, sizes: Sequence[Size], fill: Any, dtype: torch.dtype) -> Term:
        return self.term(aten.full.default, sizes, dtype, list(sizes), fill, dtype=dtype)

    def arange(self, count: Size) -> Term:
        return self.term(aten.arange.default, [count], torch.int64, count)

    def refusal(self, cause: str, cure: str = "do that step in your own code") -> QplanError:
        return QplanError(f"{self._program.where(self.node)} {cause}; {cure}")


def nodes_in(items: Any) -> Any:
    return map_aggregate(items, lambda item: item.node if isinstance(item, Term) else item)


def _unary(target: Any, dtype: torch.dtype | None = None) -> Callable[[Term], Term]:
    return lambda x: x.site.term(target, x.shape, dtype or x.dtype, x)


def _binary(target: Any, dtype: torch.dtype | None = None, swap: bool = False) -> Callable[[Term, Any], Term]:
    def method(x: Term, other: Any) -> Term:
        other = x.like(other)
        operands = (other, x) if swap else (x, other)
        return x.site.term(target, broadcast(x.shape, other.shape), dtype or x.dtype, *operands)

    return method


class Term:
    def __init__(self, site: Site, node: Node) -> None:
        self.site, self.node = site, node
        self.dtype: torch.dtype = value(node).dtype
        self.shape: list[Size] = [expression(n) if is_static(n) else n for n in value(node).shape]
        self.ndim = len(self.shape)

    __add__ = __radd__ = _binary(aten.add.Tensor)
    __mul__ = __rmul__ = _binary(aten.mul.Tensor)
    __sub__, __rsub__ = _binary(aten.sub.Tensor), _binary(aten.sub.Tensor, swap=True)
    __truediv__, __rtruediv__ = _binary(aten.div.Tensor), _binary(aten.div.Tensor, swap=True)
    __pow__, __rpow__ = _binary(aten.pow.Tensor_Tensor), _binary(aten.pow.Tensor_Tensor, swap=True)
    __mod__ = _binary(aten.remainder.Tensor)  # of integers, by a divisor that cannot trap
    fmod = _binary(aten.fmod.Tensor)  # of floats
    __lt__, __le__ = _binary(aten.lt.Tensor, torch.bool), _binary(aten.le.Tensor, torch.bool)
    __gt__, __ge__ = _binary(aten.gt.Tensor, torch.bool), _binary(aten.ge.Tensor, torch.bool)
    eq, ne = _binary(aten.eq.Tensor, torch.bool), _binary(aten.ne.Tensor, torch.bool)
    __and__, __or__ = _binary(aten.bitwise_and.Tensor), _binary(aten.bitwise_or.Tensor)
    __xor__, __invert__ = _binary(aten.bitwise_xor.Tensor), _unary(aten.bitwise_not.default)
    __neg__, __abs__ = _unary(aten.neg.default), _unary(aten.abs.default)
    exp, log, sqrt = _unary(aten.exp.default), _unary(aten.log.default), _unary(aten.sqrt.default)
    sin, cos, tan = _unary(aten.sin.default), _unary(aten.cos.default), _unary(aten.tan.default)
    tanh, atan = _unary(aten.tanh.default), _unary(aten.atan.default)
    floor, ceil, round = _unary(aten.floor.default), _unary(aten.ceil.default), _unary(aten.round.default)
    isnan = _unary(aten.isnan.default, torch.bool)
    # These two may drop a NaN.
    at_least, at_most = _binary(aten.maximum.default), _binary(aten.minimum.default)

    def __floordiv__(self, other: Any) -> Term:
        """Of integers that are not negative, or that divide exactly."""
        other = self.like(other)
        sizes = broadcast(self.shape, other.shape)
        return self.site.term(aten.div.Tensor_mode, sizes, self.dtype, self, other, rounding_mode="trunc")

    def __matmul__(self, other: Term) -> Term:
        """Of matrices, or batches of them."""
        sizes = [*broadcast(self.shape[:-2], other.shape[:-2]), self.shape[-2], other.shape[-1]]
        return self.site.term(aten.matmul.default, sizes, self.dtype, self, other)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_constant(self) -> bool:
        return is_constant(self.node)

    @property
    def count(self) -> Size:
        return math.prod(self.shape)

    def like(self, other: Any) -> Term:
        """A number, a size or a term, in this one's type."""
        return other.to(self.dtype) if isinstance(other, Term) else self.site.full([], other, self.dtype)

    def to(self, dtype: torch.dtype) -> Term:
        if dtype == self.dtype:
            return self
        return self.site.term(aten._to_copy.default, self.shape, dtype, self, dtype=dtype)

    def failing_where(self, faults: Term, cause: str) -> Term:
        """Stands for this term, and makes a pass in which any of `faults` is true an error."""
        message = f"with this input, {origin(self.site.node)} {cause}"
        return Term(self.site, self.site.failing_where(self.node, faults.node, message))

    def finite(self) -> Term:
        """Checked, for a computation that would spread NaN or an infinity otherwise than PyTorch's does."""
        if not (self.site.hazard and self.is_float) or self.is_constant:
            return self
        return self.failing_where(~(abs(self) < math.inf), "gets NaN or an infinity, which it cannot take")

    def within(self, size: Size, negative: bool = False) -> Term:
        """An index that the model gives, checked. `negative`: it may count from the end."""
        index = Term(self.site, lookups.in_range(self.site, self.site.node, self.node, size, negative))
        index = index.to(torch.int64)
        return where(index < 0, index + size, index) if negative else index

    def reshape(self, *sizes: Size) -> Term:
        if [*map(expression, sizes)] == [*map(expression, self.shape)]:
            return self
        return self.site.term(aten.reshape.default, sizes, self.dtype, self, list(sizes))

    def ranked(self) -> Term:
        """A scalar as a vector, which is how PyTorch takes it along a dimension."""
        return self if self.ndim else self.reshape(1)

    def flat(self) -> Term:
        return self.reshape(self.count)

    def unsqueeze(self, dim: int) -> Term:
        dim %= self.ndim + 1
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def along(self, dim: int, rank: int) -> Term:
        """A vector, laid along that dimension of a tensor of this rank."""
        return self.reshape(*self.shape, *[1] * (rank - 1 - dim % rank))

    def expand(self, *sizes: Size) -> Term:
        ranked = self.reshape(*[1] * (len(sizes) - self.ndim), *self.shape)
        if all(map(same, sizes, ranked.shape)):
            return ranked
        return self.site.term(aten.expand.default, sizes, self.dtype, ranked, list(sizes))

    def permute(self, *order: int) -> Term:
        if list(order) == list(range(self.ndim)):
            return self
        sizes = [self.shape[dim] for dim in order]
        return self.site.term(aten.permute.default, sizes, self.dtype, self, list(order))

    def move(self, source: int, target: int) -> Term:
        order = [dim for dim in range(self.ndim) if dim != source % self.ndim]
        order.insert(target % self.ndim, source % self.ndim)
        return self.permute(*order)

    def resized(self, dim: int, *sizes: Size) -> list[Size]:
        """Its shape, with these in place of one size."""
        dim %= self.ndim
        return [*self.shape[:dim], *sizes, *self.shape[dim + 1 :]]

    def narrow(self, dim: int, start: Size, length: Size, step: int = 1) -> Term:
        if same(length, self.shape[dim]):
            return self
        if same(length, 0):
            return self.site.full(self.resized(dim, 0), 0, self.dtype)
        bounds = (dim % self.ndim, start, start + (length - 1) * step + 1, step)
        return self.site.term(aten.slice.Tensor, self.resized(dim, length), self.dtype, self, *bounds)

    def select(self, dim: int, index: Size) -> Term:
        return self.narrow(dim, index, 1).reshape(*self.resized(dim))

    def padded(self, dim: int, before: int, after: int, fill: Any = 0) -> Term:
        widths = [0, 0] * (self.ndim - 1 - dim % self.ndim) + [before, after]
        sizes = self.resized(dim, self.shape[dim] + before + after)
        if not any(widths):
            return self
        return self.site.term(aten.constant_pad_nd.default, sizes, self.dtype, self, widths, fill)

    def take(self, dim: int, index: Term) -> Term:
        """The index's dimensions stand in place of `dim`. As in the next two, it must be in range."""
        sizes = self.resized(dim, index.count)
        taken = self._indexed(aten.index_select.default, sizes, dim, index.flat())
        return taken.reshape(*self.resized(dim, *index.shape))

    def gather(self, dim: int, index: Term) -> Term:
        return self._indexed(aten.gather.default, index.shape, dim, index)

    def scatter(self, dim: int, index: Term, source: Term, reduce: str | None = None) -> Term:
        source = source.expand(*index.shape)
        if reduce is None:
            return self._indexed(aten.scatter.src, self.shape, dim, index, source)
        return self._indexed(aten.scatter_reduce.two, self.shape, dim, index, source, reduce)

    def _indexed(self, target: Any, sizes: Sequence[Size], dim: int, *operands: Any) -> Term:
        result = self.site.term(target, sizes, self.dtype, self, dim % self.ndim, *operands)
        result.node.meta["in_range"] = True
        return result

    def dims(self, named: int | Iterable[int] | None) -> list[int]:
        """The dimensions that a reduction names: all of them if none."""
        named = [named] if isinstance(named, int) else list(named or range(self.ndim))
        return sorted({dim % self.ndim for dim in named}) if self.ndim else []

    def reduce(self, target: Any, named: int | Iterable[int] | None) -> Term:
        """It keeps the dimensions."""
        if not (dims := self.dims(named)):
            return self
        sizes = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return self.site.term(target, sizes, self.dtype, self, dims, True)

    def sum(self, dims: int | Iterable[int] | None) -> Term:
        return self.reduce(aten.sum.dim_IntList, dims)

    def mean(self, dims: int | Iterable[int] | None) -> Term:
        return self.reduce(aten.mean.dim, dims)

    def any(self, dims: int | Iterable[int] | None) -> Term:
        return self.to(torch.bool).to(torch.float32).reduce(aten.amax.default, dims) > 0

    def cumsum(self, dim: int) -> Term:
        return self.site.term(aten.cumsum.default, self.shape, self.dtype, self, dim % self.ndim)

    def again(self, *args: Any) -> Term:
        """The site's own call, on this operand and with these other arguments, or else its own."""
        node, result = self.site.node, self.site.result
        args, kwargs = (args, {}) if args else (node.args[1:], node.kwargs)
        return self.site.term(node.target, result.shape, result.dtype, self, *args, **kwargs)


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(sizes)) + list(sizes) for sizes in shapes), strict=True)
    return [next((size for size in column if not same(size, 1)), 1) for column in columns]


def where(condition: Term, chosen: Any, other: Any) -> Term:
    """At least one of the two is a term."""
    typed = chosen if isinstance(chosen, Term) else other
    operands = condition, typed.like(chosen), typed.like(other)
    sizes = broadcast(*(operand.shape for operand in operands))
    return typed.site.term(aten.where.self, sizes, typed.dtype, *operands)


def cat(parts: Sequence[Term], dim: int) -> Term:
    first = parts[0]
    sizes = first.resized(dim, sum(part.shape[dim] for part in parts))
    return first.site.term(aten.cat.default, sizes, first.dtype, list(parts), dim % first.ndim)


def promoted(expansion: Expansion) -> Expansion:
    """Gives it every tensor in the type of the call's result."""

    def cast(*args: Any) -> Any:
        return expansion(*(x.to(x.site.result.dtype) if isinstance(x, Term) else x for x in args))

    return cast


def paired(expansion: Expansion) -> Expansion:
    """As `promoted`, where either of the first two operands may be a number."""

    def cast(first: Any, second: Any, *rest: Any) -> Any:
        typed = first if isinstance(first, Term) else second
        return expansion(typed.like(first), typed.like(second), *rest)

    return promoted(cast)


def table(rows: dict[str, Expansion]) -> dict[Any, Expansion]:
    """Each key lists ATen's operators, as in `add.Tensor sin`."""
    names = {(*name.split("."), "default")[:2]: each for key, each in rows.items() for name in key.split()}
    return {getattr(getattr(aten, name), overload): each for (name, overload), each in names.items()}
