"""A float32 weight that is read only while an operator uses it, so that a model need not fit in memory.

It stays in its file, in its stored type. Reshaping, slicing, joining or scaling such weights gives another
one, a matmul widens it a tile at a time, and any other operator gets an ordinary float32 tensor.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from qplan.data.file_format import FLOATS, FileFormat, joined
from qplan.passes.matmul import MatmulRows, tiled_gradient, tiled_linear
from qplan.passes.rows import RowReader, reshaped, rows_at_once

aten = torch.ops.aten
_ALIASES = {aten.alias.default, aten.detach.default, aten.clone.default}
_VIEWS = {aten.view.default, aten._unsafe_view.default}
# These only move values, so they give the same in the stored type.
_MOVES = {
    *(*_VIEWS, aten.t.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default),
    *(aten.squeeze.dim, aten.slice.Tensor, aten.select.int, aten.cat.default, aten.stack.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.index_select.default),
}


class WriteError(RuntimeError):
    """An operator would change a lazy weight in place, and the change would be lost."""


class FileEncoding(NamedTuple):
    """How a quantised file holds a lazy weight."""

    format: FileFormat
    # If that format is exact: its integers and their scales, as lazy weights of its own shape.
    factors: tuple[Tensor, ...] = ()

    @property
    def inexact(self) -> "FileEncoding":
        return FileEncoding(self.format.inexact)


class LazyWeight(Tensor):
    open: Callable[[], MatmulRows]  # what it returns holds memory until it is dropped
    encoding: FileEncoding | None

    def __new__(
        cls, shape: tuple[int, ...], opener: Callable[[], MatmulRows], encoding: FileEncoding | None = None
    ) -> Self:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))
        made.open, made.encoding = opener, encoding
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and isinstance(args[1], cls) and args[1].ndim == 2:
            return linear(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALIASES:
            return cls(args[0].shape, args[0].open, args[0].encoding)
        if func in _MOVES:
            return _moved(aten.reshape.default if func in _VIEWS else func, args, kwargs)
        if func is aten.mul.Tensor and isinstance(args[0], cls) and _scales_columns(*args):
            return derived(args[0], lambda: dense(args[0]) * args[1])
        if func is aten.embedding.default:
            return _looked_up(args[0].open(), args[1], args[0].shape[1])
        if func is aten.equal.default:
            return torch.equal(*map(as_stored, args))
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for each in func._schema.arguments:
            if each.alias_info and each.alias_info.is_write and isinstance(given.get(each.name), cls):
                raise WriteError(f"{func} changes a weight in place")
        args, kwargs = pytree.tree_map_only(cls, dense, (args, kwargs))
        return func(*args, **kwargs)


def rows_of(tensor: Tensor) -> MatmulRows:
    return tensor.open() if isinstance(tensor, LazyWeight) else tensor


def encoding_of(tensor: Tensor) -> FileEncoding | None:
    return tensor.encoding if isinstance(tensor, LazyWeight) else None


def derived(weight: Tensor, opener: Callable[[], MatmulRows]) -> LazyWeight:
    """A lazy weight of the same shape with other values, which deserves as many bits."""
    encoding = encoding_of(weight)
    return LazyWeight(tuple(weight.shape), opener, encoding and encoding.inexact)


def as_stored(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values, which may be of a shorter float type."""
    rows = rows_of(tensor)
    return rows if isinstance(rows, Tensor) else rows[:]


def stored_type(tensor: Tensor) -> torch.dtype:
    """That of `as_stored`."""
    rows = rows_of(tensor)
    return (rows if isinstance(rows, Tensor) else rows[:1]).dtype


def in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """As `as_stored`, a few rows at a time, so that a quantised weight is never widened whole."""
    rows, height = rows_of(tensor), rows_at_once(tensor.shape)
    return (rows[start : start + height] for start in range(0, len(rows), height))


def dense(item: Any) -> Any:
    """A lazy weight as an ordinary float32 tensor. Anything else is returned as it is."""
    return as_stored(item).float() if isinstance(item, LazyWeight) else item


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a constant weight, lazy or not."""
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and x.dtype == weight.dtype
    if not fits or isinstance(x, LazyWeight) or (weight.requires_grad and torch.is_grad_enabled()):
        return F.linear(dense(x), dense(weight), dense(bias))
    result = _Linear.apply(x, functools.partial(rows_of, weight.detach()))
    return result if bias is None else result + bias


class _Linear(torch.autograd.Function):
    """Its backward pass reads the weight again, so autograd keeps no copy of it."""

    @staticmethod
    def forward(context: Any, x: Tensor, opener: Callable[[], MatmulRows]) -> Tensor:
        context.opener, context.columns = opener, x.shape[-1]
        return tiled_linear(x.detach(), opener())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return tiled_gradient(gradient, context.opener(), context.columns), None


@contextlib.contextmanager
def hollowed(module: torch.nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """Replaces the module's lazy weights with plain tensors that hold no values, for torch.export.

    Yields a function that gives back the weight for which a tensor stands.
    """
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    places = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, LazyWeight)]
    stand_ins: dict[object, Tensor] = {}
    weights = {}
    try:
        for table, name, weight in places:
            hollow = torch.tensor(torch.nan).expand(weight.shape)
            if isinstance(weight, torch.nn.Parameter):
                hollow = torch.nn.Parameter(hollow, weight.requires_grad)
            table[name] = stand_ins.setdefault(weight.open, hollow)  # tied weights stay tied
            weights[table[name].data_ptr()] = weight.detach()
        yield lambda tensor: weights.get(tensor.data_ptr(), tensor)
    finally:
        for table, name, weight in places:
            table[name] = weight


def _moved(func: Any, args: Any, kwargs: Any) -> Any:
    def result(index: int | None) -> Tensor:
        found = func(*pytree.tree_map_only(LazyWeight, as_stored, args), **kwargs)
        return found if index is None else found[index]

    blanks = pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
    blank = func(*blanks, **kwargs)
    if isinstance(blank, Tensor) and blank.dtype != torch.float32:
        return result(None)
    form, factors = _moved_encoding(func, args, kwargs)

    def lazy(like: Tensor, index: int | None) -> LazyWeight:
        own = tuple(each if index is None else each[index] for each in factors)
        opener = (not kwargs and _by_rows(func, args, like.shape)) or functools.partial(result, index)
        return LazyWeight(like.shape, opener, FileEncoding(form, own) if form else None)

    return lazy(blank, None) if isinstance(blank, Tensor) else [lazy(x, at) for at, x in enumerate(blank)]


def _by_rows(func: Any, args: Any, shape: torch.Size) -> Callable[[], MatmulRows] | None:
    """Opens a move of stacked matrices, such as experts, so that reading some leaves the others unread."""
    parts, rest = pytree.tree_leaves(args[0]), args[1:]
    rank = parts[0].ndim
    if (
        max(rank, len(shape)) < 3
        or not all(part.numel() and part.ndim for part in parts)
        or not shape.numel()
    ):
        return None
    if func is aten.reshape.default:
        return lambda: reshaped(rows_of(parts[0]), shape)
    if func is aten.select.int and rest[0] == 0:
        return lambda: rows_of(parts[0])[(row := rest[1] % len(parts[0])) : row + 1][0]
    if func is aten.stack.default and not any(rest):
        dtype = functools.cache(lambda: functools.reduce(torch.promote_types, map(stored_type, parts)))
        return lambda: RowReader(shape, lambda rows: torch.stack([*map(as_stored, parts[rows])]).to(dtype()))
    if func is aten.permute.default:
        axes = rest[0][1:]
    elif func is aten.transpose.int:
        axes = rest
    else:
        axes = rest[:1] if func in (aten.cat.default, aten.stack.default, aten.slice.Tensor) else ()
    if not axes or any(axis % len(shape) == 0 for axis in axes):
        return None

    def opener() -> MatmulRows:
        opened = [rows_of(part) for part in parts]
        if func in (aten.cat.default, aten.stack.default):
            return RowReader(shape, lambda rows: func([each[rows] for each in opened], *rest))
        if isinstance(opened[0], Tensor):
            return func(opened[0], *rest)
        return RowReader(shape, lambda rows: func(opened[0][rows], *rest))

    return opener


def _moved_encoding(func: Any, args: Any, kwargs: Any) -> tuple[FileFormat | None, list[Any]]:
    """The format of a move's result, and the same move of its integers and of their scales."""
    parts = pytree.tree_leaves(args[0])
    if not any(map(encoding_of, parts)):
        return None, []
    form = joined([((encoding_of(part) or FileEncoding(FLOATS)).format, part.numel()) for part in parts])

    def factor(which: int) -> Any:
        return _moved(
            func, (pytree.tree_map(lambda x: x.encoding.factors[which], args[0]), *args[1:]), kwargs
        )

    return form, [factor(0), factor(1)] if form.exact and all(part.encoding.factors for part in parts) else []


def _scales_columns(matrix: Tensor, other: Any) -> bool:
    return type(other) is Tensor and other.dtype == torch.float32 and other.shape == matrix.shape[-1:]


def _looked_up(table: MatmulRows, ids: Tensor, width: int) -> Tensor:
    if isinstance(table, Tensor):
        return F.embedding(ids, table).float()
    wanted, places = ids.unique(return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(table):
        raise IndexError("index out of range in self")
    rows = [table[row : row + 1].float() for row in wanted.tolist()]
    return torch.cat([torch.empty(0, width), *rows])[places]
