"""Mends PyTorch's shape rules where they do not hold at every size."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from qplan.passes.ops import aten

_SQUEEZES = {aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_.dim, aten.squeeze_.dims}
_POOLS = {
    getattr(aten, name.format(rank)).default: rank
    for name in ("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d")
    for rank in (1, 2, 3)
}


class Shapes(FakeTensorMode):
    """PyTorch's shape inference, which notes every condition that a shape depends on."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SQUEEZES:  # its rule would take a dynamic size not to be 1
            dims = args[1] if isinstance(args[1], list | tuple) else [args[1]]
            for dim in dims if args[0].ndim else ():
                bool(args[0].shape[dim] == 1)
        elif func is aten.convolution.default:
            _check_extent(*args)
        elif func in _POOLS and any(isinstance(size, torch.SymInt) for size in args[0].shape):
            names = [argument.name for argument in func._schema.arguments]
            given = dict(zip(names, args, strict=False)) | kwargs
            if given.get("ceil_mode"):
                with self:
                    given |= {"self": _with_overhang(given, _POOLS[func]), "ceil_mode": False}
                args, kwargs = (
                    tuple(given[name] for name in names[: len(args)]),
                    {n: given[n] for n in kwargs},
                )
        return super().dispatch(func, types, args, kwargs)


def _check_extent(x: Any, weight: Any, _: Any, *geometry: Any) -> None:
    """A convolution's own check is lost among its questions about the layout."""
    rank, transposed = weight.ndim - 2, geometry[3]
    columns = [_each(sizes, rank) for sizes in (*geometry[:3], geometry[4] or 0)]
    for size, width, stride, pad, dilation, extra in zip(
        x.shape[2:], weight.shape[2:], *columns, strict=False
    ):
        reach = dilation * (width - 1) + 1
        spare = (size - 1) * stride + reach + extra - 1 - 2 * pad if transposed else size + 2 * pad - reach
        if isinstance(spare, torch.SymInt):
            torch._check(spare >= 0, lambda: "the input is too small for the convolution")


def _each(sizes: Any, rank: int) -> list[int]:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _with_overhang(given: Mapping[str, Any], rank: int) -> torch.Tensor:
    """An input that gives as many whole windows as `ceil_mode` makes, which drops one in the padding."""
    x, kernel = given["self"], given["kernel_size"]
    geometry = (kernel, given.get("stride") or kernel, given.get("padding", 0), given.get("dilation", 1))
    columns = [_each(sizes, rank) for sizes in geometry]
    extent = [
        size + min(stride - 1, dilation * (width - 1) - pad)
        for size, width, stride, pad, dilation in zip(x.shape[-rank:], *columns, strict=True)
    ]
    return x.new_empty([*x.shape[:-rank], *extent])


class DynamicOperators(TorchFunctionMode):
    """Traces the functions whose own kernels need a plain number in terms of those that take any size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.max_pool1d, torch.max_pool1d) and args and isinstance(args[0].shape[-1], torch.SymInt):
            return _pooled_as_a_row(*args, **(kwargs or {}))
        if func is torch.linspace and (spaced := _spaced(*args, **(kwargs or {}))) is not None:
            return spaced
        return func(*args, **(kwargs or {}))


def _spaced(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> torch.Tensor | None:
    """`linspace` of floats, counted from the nearer end as PyTorch does. None if nothing in it is dynamic."""
    dtype = dtype or torch.get_default_dtype()
    dynamic = any(isinstance(number, torch.SymInt | torch.SymFloat) for number in (start, end, steps))
    if not (dynamic and dtype.is_floating_point) or options.get("out") is not None:
        return None
    start, end, last = (
        number.to(dtype) if isinstance(number, torch.Tensor) else torch.full((), number, dtype=dtype)
        for number in (start, end, steps - 1)
    )
    places, step = torch.arange(steps).to(dtype), (end - start) / last.clamp(min=1)
    early = (places * 2 < last) | (places == 0)
    return torch.where(early, start + step * places, end - step * (last - places))


def _pooled_as_a_row(
    x: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: object,
) -> torch.Tensor:
    geometry = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    kernel, steps, pads, gaps = ((across, *_each(along, 1)) for across, along in geometry)
    return torch.max_pool2d(x.unsqueeze(-2), kernel, steps, pads, gaps, ceil_mode).squeeze(-2)
