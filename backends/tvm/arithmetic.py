"""Operators that work element by element, as IEEE 754 and PyTorch define them.

TVM's simplifier takes floats for real numbers: it cancels `(x + 1) - 1`, takes `x == x` for true, and
divides by multiplying. So constants stay in tensors, and signs and truth values pass through bitwise
operators, which it leaves alone. LLVM removes those again.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import tvm
from tvm import relax, te, tirx

from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels import functions
from qplan.backends.tvm.kernels.builder import Expr, cast, view
from qplan.backends.tvm.rules import Rule

_IN_LIBM = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan")


def dtype(x: Expr) -> str:
    return str(x.ty.dtype)


def is_float(x: Expr) -> bool:
    return dtype(x).startswith("float")


def negation(truth: Expr) -> Expr:
    return tirx.bitwise_xor(truth, tirx.const(True, "bool"))


def is_nan(x: Expr) -> Expr:
    return tirx.isnan(x) if is_float(x) else tirx.const(False, "bool")


def equal(a: Expr, b: Expr) -> Expr:
    return _comparison(tirx.EQ, a, b)


def tensors_of(f: Function, node: Any) -> list[Any] | None:
    """None where TVM's converter is needed: it computes with constants and shapes as it compiles."""
    given = [f.get(value) for value in node.inputs if value is not None]
    if all(isinstance(x, tvm.ir.GenericConst) for x in given):
        return None
    given = [f.blocks.normalize(x) for x in given]
    known = all(isinstance(x.ty, relax.TensorType) and isinstance(x.ty.shape, relax.ShapeExpr) for x in given)
    return given if known else None


def _comparison(compare: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    if dtype(a) == "bool":
        a, b = cast(a, "int8"), cast(b, "int8")
    return tirx.bitwise_and(compare(a, b), negation(is_nan(a))) if is_float(a) else compare(a, b)


def _negative(x: Expr) -> Expr:
    if dtype(x) != "float32":
        return _like(x, 0) - x
    return view(view(x, "uint32") ^ tirx.const(1 << 31, "uint32"), "float32")


def _extreme(beats: Callable[[Expr, Expr], Expr], *items: Expr) -> Expr:
    """NaN beats every number."""

    def better(a: Expr, b: Expr) -> Expr:
        return tirx.Select(tirx.bitwise_or(_comparison(beats, b, a), is_nan(b)), b, a)

    return functools.reduce(better, items)


def _divisor(b: Expr) -> Expr:
    """A processor traps on a divisor of 0, which the stage reports, and on the least integer over -1."""
    return tirx.Select(tirx.bitwise_or(b == _like(b, 0), _is_minus_one(b)), _like(b, 1), b)


def _is_minus_one(x: Expr) -> Expr:
    return tirx.const(False, "bool") if dtype(x).startswith("uint") else tirx.EQ(x, _like(x, -1))


def _divide(a: Expr, b: Expr) -> Expr:
    return (
        a / b if is_float(a) else tirx.Select(_is_minus_one(b), _negative(a), tirx.truncdiv(a, _divisor(b)))
    )


def _remainder(truncates: bool, a: Expr, b: Expr) -> Expr:
    if is_float(a):
        return _libm("fmod", a, b)
    return (tirx.truncmod if truncates else tirx.floormod)(a, _divisor(b))


def _power(base: Expr, exponent: Expr) -> Expr:
    if is_float(base):
        return _libm("pow", base, cast(exponent, dtype(base)))
    exponent, one = cast(exponent, "int64"), _like(base, 1)

    def from_bit(bit: int, square: Expr) -> Expr:
        factor = tirx.Select(exponent >> bit & 1 == 1, square, one)
        return (
            factor
            if bit == 62
            else factor * functions.shared(square * square, lambda s: from_bit(bit + 1, s))
        )

    unit = tirx.bitwise_or(base == one, _is_minus_one(base))
    return tirx.Select(tirx.bitwise_or(exponent >= 0, unit), from_bit(0, base), _like(base, 0))


def _libm(name: str, *arguments: Expr) -> Expr:
    """TVM's own are short series, or differences of exponentials. CUDA has these under the same names."""
    kind = dtype(arguments[0])
    return tirx.call_pure_extern(kind, name + "f" * (kind == "float32"), *arguments)


def _like(x: Expr, number: float) -> Expr:
    return tirx.const(number, dtype(x))


def _pointwise(f: Function, node: Any, function: Callable[..., Expr]) -> Any:
    if (tensors := tensors_of(f, node)) is None:
        return None

    def pointwise(*operands: Any) -> Any:
        rank = max(len(x.shape) for x in operands)
        shapes = [[1] * (rank - len(x.shape)) + list(x.shape) for x in operands]
        shape = [next((size for size in sizes if not is_one(size)), 1) for sizes in zip(*shapes, strict=True)]
        return te.compute(
            shape, lambda *at: function(*(_broadcast(x, at) for x in operands)), name="pointwise"
        )

    return f.blocks.emit_te(pointwise, *tensors, primfunc_name_hint=node.op_type.lower())


def _broadcast(x: Any, at: Sequence[Expr]) -> Expr:
    own = at[len(at) - len(x.shape) :]
    return x(*(0 if is_one(size) else index for size, index in zip(x.shape, own, strict=True)))


def is_one(size: Any) -> bool:
    return isinstance(size, int | tirx.IntImm) and int(size) == 1


def _clip(f: Function, node: Any) -> Any:
    sides = [beats for beats, bound in zip((tirx.GT, tirx.LT), node.inputs[1:], strict=False) if bound]

    def clip(x: Expr, *bounds: Expr) -> Expr:
        for beats, bound in zip(sides, bounds, strict=True):
            x = _extreme(beats, x, bound)
        return x

    return _pointwise(f, node, clip)


def _cast(f: Function, node: Any) -> Any:
    if node.attributes.get_int("to") != ir.DataType.BOOL:
        return None
    return _pointwise(f, node, lambda x: negation(equal(x, _like(x, 0))))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": operator.add,
    "Sub": lambda a, b: a + _negative(b) if is_float(a) else a - b,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": _power,
    "Neg": _negative,
    "Round": tirx.nearbyint,
    "Tanh": lambda x: functions.tanh(x) if dtype(x) == "float32" else _libm("tanh", x),
    **{name: functools.partial(_libm, name.lower()) for name in _IN_LIBM},
    "Softplus": lambda x: tirx.Select(x > _like(x, 40), x, _libm("log1p", _libm("exp", x))),
    "Max": functools.partial(_extreme, tirx.GT),
    "Min": functools.partial(_extreme, tirx.LT),
    "Equal": equal,
    "Less": functools.partial(_comparison, tirx.LT),
    "LessOrEqual": functools.partial(_comparison, tirx.LE),
    "Greater": functools.partial(_comparison, tirx.GT),
    "GreaterOrEqual": functools.partial(_comparison, tirx.GE),
    "IsNaN": is_nan,
    "Not": negation,
    "And": tirx.bitwise_and,
    "Or": tirx.bitwise_or,
    "Xor": tirx.bitwise_xor,
    "Where": tirx.Select,
}
RULES: dict[str, Rule] = {
    **{name: functools.partial(_pointwise, function=function) for name, function in _FUNCTIONS.items()},
    "Mod": lambda f, node: _pointwise(
        f, node, functools.partial(_remainder, bool(node.attributes.get_int("fmod", 0)))
    ),
    "Clip": _clip,
    "Cast": _cast,
}
