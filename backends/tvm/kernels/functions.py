"""Elementary functions as plain arithmetic, on a scalar or a vector.

LLVM would call libm once for each lane.
"""

import math
from collections.abc import Callable

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Expr, cast, lanes_of, view

_LN2_HIGH = 0.693359375  # few bits, so that its product with the exponent is exact
_EXP_RANGE = 80.0  # short of float32's, so that no result is subnormal: those are slow to compute with
# A minimax fit on ±ln(2) / 2, whose relative error is under 1e-7
_EXP_TERMS = (1.0, 0.999999707, 0.499991497, 0.166676363, 0.0418979127, 0.00829029695)
_TANH_TERMS = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)  # Taylor's, of tanh(x) / x in x²
_TINY = 1e-30  # an integer's limit can still be divided by it
# Abramowitz and Stegun 7.1.26, which errs by at most 1.5e-7
_ERF_P, _ERF_TERMS = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def like(x: Expr, number: float, dtype: str = "float32") -> Expr:
    lanes, scalar = x.ty.dtype.lanes, tirx.const(number, dtype)
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def exp(x: Expr) -> Expr:
    """Zero far below zero, so a masked score weighs nothing, and infinite far above. NaN stays NaN."""

    def in_range(y: Expr) -> Expr:
        def scaled(n: Expr) -> Expr:
            rest = y - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
            power = (tirx.Cast(like(x, 0, "int32").ty, n) + 127) * (1 << 23)
            return shared(rest, lambda r: _polynomial(r, _EXP_TERMS)) * tirx.reinterpret(x.ty, power)

        result = shared(tirx.floor(y * math.log2(math.e) + 0.5), scaled)
        result = tirx.Select(y > like(x, _EXP_RANGE), like(x, math.inf), result)
        return tirx.Select(y < like(x, -_EXP_RANGE), like(x, 0.0), result)

    return shared(x, in_range)


def sigmoid(x: Expr) -> Expr:
    return like(x, 1.0) / (exp(like(x, 0.0) - x) + 1.0)


def tanh(x: Expr) -> Expr:
    """A series near zero, where a difference of exponentials would have no digits left."""

    def of(y: Expr) -> Expr:
        near = y * shared(y * y, lambda square: _polynomial(square, _TANH_TERMS))
        far = like(x, 1.0) - like(x, 2.0) / (exp(y * 2.0) + 1.0)
        return tirx.Select(tirx.abs(y) < like(x, 0.25), near, far)

    return shared(x, of)


def across_lanes(operation: str, vector: Expr) -> Expr:
    """`operation` is "fmax" or "fadd" for float32, and "smax" or "add" for int32."""
    if operation in ("smax", "add"):
        return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{operation}", vector)
    if lanes_of(vector) == 1:
        return vector
    # For floats LLVM would keep the order, or test for NaN, and so take one lane at a time.
    return across_lanes(operation, shared(vector, lambda whole: _join_halves(operation, whole)))


def _join_halves(operation: str, vector: Expr) -> Expr:
    half = lanes_of(vector) // 2
    low, high = (tirx.Shuffle([vector], list(range(start, start + half))) for start in (0, half))
    return low + high if operation == "fadd" else tirx.max(low, high)


def magnitude_bits(x: Expr) -> Expr:
    """Integers in the order of the magnitudes. Unlike a float maximum, theirs keeps a NaN."""
    return view(x, "int32") & like(x, 0x7FFFFFFF, "int32")


def rounded(x: Expr, largest: Expr, limit: int) -> Expr:
    """`x` quantised to int32, with `limit` for a magnitude of `largest`."""
    return cast(tirx.nearbyint(x * (float(limit) / tirx.max(largest, _TINY))), "int32")


def snap(x: Expr, scale: Expr, zero: Expr) -> Expr:
    """The nearest value that a uint8 with this scale and zero point stands for."""
    return tirx.min(tirx.max(tirx.nearbyint(x / scale), 0.0 - zero), 255.0 - zero) * scale


def _gelu(x: Expr) -> Expr:
    t = like(x, 1.0) / (tirx.abs(x) * (_ERF_P / math.sqrt(2)) + 1.0)
    tail = shared(t, lambda u: _polynomial(u, _ERF_TERMS)) * exp(x * x * -0.5) * 0.5
    return shared(tail, lambda p: x * tirx.Select(x < like(x, 0.0), p, like(x, 1.0) - p))


def _polynomial(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    result = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def shared(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Names a value, since TVM's passes would walk it again at each of its uses."""
    name = tirx.Var("shared", value.ty)
    return tirx.Let(name, value, body(name))


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: tirx.Select(x < like(x, 0.0), like(x, 0.0), x),
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * sigmoid((x * x * 0.044715 + 1.0) * x * (2 * math.sqrt(2 / math.pi))),
}
