"""Elementary functions and activations, with PyTorch's digits near zero and in the tails."""

import math
from typing import Any

import torch

from qplan.passes.canonical.expansions.terms import Term, is_static, paired, promoted, table, where
from qplan.passes.ops import aten
from qplan.passes.program import is_call

_LN2 = math.log(2)


def polynomial(x: Term, coefficients: Any) -> Term:
    """The constant term comes first."""
    result = x.like(float(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        result = result * x + float(coefficient)
    return result


def is_negative(x: Term) -> Term:
    """-0 is."""
    return (x < 0) | (1 / x < 0) if x.is_float else x.to(torch.int64) < 0


def signed(magnitude: Term, x: Term) -> Term:
    return where(x < 0, -magnitude, magnitude)


def is_infinite(x: Term) -> Term:
    return abs(x).eq(math.inf) if x.is_float else x.site.full(x.shape, False, torch.bool)


def keeping_nan(result: Term, *operands: Term) -> Term:
    """For an operator that an engine may answer a NaN with a number."""
    for x in operands if result.site.hazard and result.is_float else ():
        result = where(x.isnan(), x, result)
    return result


def maximum(x: Term, y: Term) -> Term:
    return x | y if x.dtype == torch.bool else keeping_nan(x.at_least(y), x, y)


def minimum(x: Term, y: Term) -> Term:
    return x & y if x.dtype == torch.bool else keeping_nan(x.at_most(y), x, y)


def log1p(x: Term) -> Term:
    """Near zero it is 2 atanh(x / (2 + x)), as a series."""
    ratio = x / (x + 2)
    return where(abs(x) < 0.25, ratio * polynomial(ratio * ratio, (2, 2 / 3, 2 / 5, 2 / 7)), (x + 1).log())


def expm1(x: Term) -> Term:
    return (x * 0.5).tanh() * (x.exp() + 1)


def sigmoid(x: Term) -> Term:
    return 1 / ((-x).exp() + 1)


def trunc(x: Term) -> Term:
    return where(x < 0, x.ceil(), x.floor()) if x.is_float else x


def _cosh(x: Term) -> Term:
    """In halves, since exp(x) overflows before cosh(x) does."""
    root = (abs(x) * 0.5).exp()
    return (root * 0.5) * root + 0.5 / (root * root)


def _asinh(x: Term) -> Term:
    size = abs(x)
    near = log1p(size + size * size / ((size * size + 1).sqrt() + 1))
    return signed(where(size > 1e8, size.log() + _LN2, near), x)


def _acosh(x: Term) -> Term:
    return where(x > 1e8, x.log() + _LN2, log1p((x - 1) + (x - 1).sqrt() * (x + 1).sqrt()))


def atan2(y: Term, x: Term) -> Term:
    height, width = abs(y), abs(x)
    angle = where(height.eq(0) & width.eq(0), 0, (height / width).atan())
    angle = where(is_infinite(y) & is_infinite(x), math.pi / 4, angle)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


def hypot(x: Term, y: Term) -> Term:
    """Scaled, since the squares may overflow or vanish."""
    x, y = abs(x), abs(y)
    large, small = where(x < y, y, x), where(x < y, x, y)
    ratio = where(small.eq(0), 0, small / large)
    return where(x.eq(math.inf) | y.eq(math.inf), math.inf, large * (ratio * ratio + 1).sqrt())


def power(x: Term, exponent: float) -> Term:
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else 1 / x.sqrt()
    if exponent in (-2, -1, 1, 2, 3):
        product = math.prod([x] * (abs(int(exponent)) - 1), start=x)
        return product if exponent > 0 else 1 / product
    return x**exponent if exponent else x.site.full(x.shape, 1, x.dtype)


def _guarded(x: Term, *_: Any) -> Term | None:
    """The engine's own operator, which it can fuse into a convolution."""
    return keeping_nan(x.again(), x) if x.site.hazard else None


def _relu(x: Term) -> Term | None:
    return _guarded(x) if x.is_float else x.at_least(0)


def _clamp(x: Term, low: Any, high: Any) -> Term | None:
    bounds = [-math.inf if low is None else low, math.inf if high is None else high]
    if x.is_float and all(isinstance(bound, int | float) for bound in bounds) and bounds[0] <= bounds[1]:
        return _guarded(x)
    for bound, limit in ((low, maximum), (high, minimum)):
        x = x if bound is None else limit(x, x.like(bound))
    return x


def _only_gates(x: Term, *readers: Any) -> bool:
    """Whether it only scales finite values, so that it stays whole for an engine to fuse."""
    return not x.site.hazard and all(is_call(user, *readers) for user in x.site.node.users)


def _sigmoid(x: Term) -> Term | None:
    return None if _only_gates(x, aten.mul.Tensor) else sigmoid(x)


def _softplus(x: Term, beta: float, threshold: float) -> Term | None:
    if _only_gates(x, aten.tanh.default) and (beta, threshold) == (1, 20):  # Mish
        return None
    scaled = x * beta
    return where(scaled > threshold, x, log1p(scaled.exp()) / beta)


def _elu(x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    y = where(x > 0, x, expm1(x if input_scale == 1 else x * input_scale) * alpha)
    return y if scale == 1 else y * scale


def _prelu(x: Term, slopes: Term) -> Term | None:
    if not x.site.hazard and is_static(*x.shape[1:]):
        return None
    return where(x > 0, x, x * (slopes.flat().along(1, x.ndim) if x.ndim > 1 else slopes.flat()))


def _round(x: Term, decimals: int) -> Term:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _angle(x: Term) -> Term:
    return where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _spaced(start: Any, end: Any, count: int, *_: Any) -> Term:
    """From the nearer end, as PyTorch counts."""
    site = (start if isinstance(start, Term) else end).site
    if not site.result.is_floating_point():
        raise site.refusal("rounds its steps to integers", "ask for floats, and convert those")
    steps = site.arange(count).to(site.result.dtype)
    start, end, last = steps.like(start), steps.like(end), steps.like(count - 1)
    step = (end - start) / last.at_least(1)
    spaced = where(steps < count // 2, start + step * steps, end - step * (last - steps))
    return where(last > 0, spaced, start)


def _ignoring_nan(limit: Any) -> Any:
    def expansion(x: Term, y: Term) -> Term:
        return where(x.isnan(), y, where(y.isnan(), x, limit(x, y))) if x.is_float else limit(x, y)

    return paired(expansion)


EXPANSIONS = table(
    {
        "log1p": promoted(log1p),
        "expm1": promoted(expm1),
        "log2": promoted(lambda x: x.log() / _LN2),
        "log10": promoted(lambda x: x.log() / math.log(10)),
        "exp2": promoted(lambda x: 2.0**x),
        "ldexp.Tensor": promoted(lambda x, y: x * 2.0**y if x.is_float else None),
        "cosh": promoted(_cosh),
        "sinh": promoted(lambda x: x.tanh() * _cosh(x)),
        "asinh": promoted(_asinh),
        "acosh": promoted(_acosh),
        "atanh": promoted(lambda x: (log1p(x) - log1p(-x)) * 0.5),
        "atan2": paired(atan2),
        "hypot": paired(hypot),
        "angle": promoted(_angle),
        "sign": _sign,
        "signbit": is_negative,
        "copysign.Tensor copysign.Scalar": paired(lambda x, y: where(is_negative(y), -abs(x), abs(x))),
        "isinf": is_infinite,
        "isnan": lambda x: None if x.is_float else is_infinite(x),
        "trunc": trunc,
        "floor ceil round": lambda x: None if x.is_float else x,
        "round.decimals": _round,
        "maximum": paired(maximum),
        "minimum": paired(minimum),
        "fmax": _ignoring_nan(maximum),
        "fmin": _ignoring_nan(minimum),
        "clamp clamp.Tensor hardtanh": promoted(_clamp),
        "relu": _relu,
        "hardsigmoid hardswish leaky_relu gelu": _guarded,
        "sigmoid": promoted(_sigmoid),
        "silu": lambda x: x * sigmoid(x) if x.site.hazard else None,
        "softplus": _softplus,
        "elu": _elu,
        "prelu": _prelu,
        "linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor": _spaced,
        "logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor": (
            lambda start, end, count, base, *_: base ** _spaced(start, end, count)
        ),
    }
)
