"""Operators that are a matmul or a convolution with a scale, a bias or padding around it."""

from typing import Any

from qplan.passes.canonical.expansions import moves
from qplan.passes.canonical.expansions.terms import Term, table
from qplan.passes.ops import aten


def _plus(bias: Term, product: Term, beta: Any, alpha: Any) -> Term:
    """With a `beta` of zero, even a NaN in the bias is ignored."""
    return product * alpha + bias * beta if beta else product * alpha


def _trilinear(*given: Any) -> Term | None:
    """As `bilinear` calls it."""
    x, weight, y, *layout, _ = given
    if layout != [[1, 3], [0], [1, 2], [2, 3]]:
        return None
    return ((x @ weight) * y).sum(2).permute(1, 0, 2)


def _convolution(x: Term, weight: Term, bias: Any, *geometry: Any) -> Term | None:
    """ONNX lets a transposed one add less than a stride at its end, and PyTorch up to a dilation."""
    if not x.is_float:
        raise x.site.refusal("convolves integers, which no engine does exactly", "convert them to float32")
    *lists, transposed, extra, groups = geometry
    rank = x.ndim - 2
    strides, pads, dilations, extra = (list(sizes) * (rank // len(sizes)) for sizes in (*lists, extra))
    if not transposed or all(more < stride for more, stride in zip(extra, strides, strict=True)):
        return None
    sizes = x.site.result.shape
    whole = [size + 2 * pad - more for size, pad, more in zip(sizes[2:], pads, extra, strict=True)]
    plain = (strides, [0] * rank, dilations, True, [0] * rank, groups)
    y = x.site.term(aten.convolution.default, [*sizes[:2], *whole], x.dtype, x, weight, None, *plain)
    for dim, (pad, more) in enumerate(zip(pads, extra, strict=True), 2):
        y = moves.padded(y, dim, -pad, more - pad)
    return y if bias is None else y + bias.along(1, y.ndim)


EXPANSIONS = table(
    {
        "addmv": lambda bias, m, v, *scales: _plus(bias, (m @ v.unsqueeze(1)).flat(), *scales),
        "addbmm": lambda bias, x, y, *scales: _plus(bias, (x @ y).sum(0), *scales),
        "_trilinear": _trilinear,
        "convolution": _convolution,
    }
)
