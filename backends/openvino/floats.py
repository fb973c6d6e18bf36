"""Rules for the operators on floats that OpenVINO computes otherwise than IEEE 754 and PyTorch do."""

import itertools
import math

import onnx_ir as ir

from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.data.stage import EXPERTS

_JUMPS = {
    "Floor",
    "Ceil",
    "Round",
    "Cast",
    "Mod",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
}
_EDGES = {"Asin", "Acos"}  # the last bit decides whether 1 is in their domain
_MATMULS = {
    "Linear",
    "MatMul",
    "Conv",
    "ConvTranspose",
    "Attention",
    "CachedAttention",
    "LinearAttention",
    *EXPERTS,
}
# They pass on the sign of a zero.
_SIGNED = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Where", "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
    *("Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Pad", "Gather", "GatherElements"),
}


def _number(e: Expansion, like: ir.Value, number: float) -> ir.Value:
    return e.constant(number, (like.dtype or ir.DataType.FLOAT).numpy().type)


def _truncated(e: Expansion, x: ir.Value, zero: ir.Value) -> ir.Value:
    return e.op("Where", e.op("Less", x, zero), e.op("Ceil", x), e.op("Floor", x))


def _less_product(e: Expansion, like: ir.Value, x: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """x - a * b, where the two nearly cancel. Halves of 12 bits multiply exactly (Dekker)."""

    def halves(value: ir.Value) -> tuple[ir.Value, ir.Value]:
        scaled = e.op("Mul", value, _number(e, like, 4097))
        high = e.op("Sub", scaled, e.op("Sub", scaled, value))
        return high, e.op("Sub", value, high)

    for left, right in itertools.product(halves(a), halves(b)):
        x = e.op("Sub", x, e.op("Mul", left, right))
    return x


def _quotient(e: Expansion, like: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Correctly rounded. OpenVINO multiplies by the reciprocal, which is often a bit off."""
    rough = e.op("Div", x, y)
    exact = e.op("Add", rough, e.op("Div", _less_product(e, like, x, rough, y), y))
    size, zero, infinity = e.op("Abs", exact), _number(e, like, 0), _number(e, like, math.inf)
    return e.op("Where", e.op("And", e.op("Less", zero, size), e.op("Less", size, infinity)), exact, rough)


def _fmod(e: Expansion, node: ir.Node) -> ir.Value | None:
    """Its own rounds the product of the quotient and the divisor."""
    if not node.attributes.get_int("fmod", 0):
        return None
    x, y = operands(node, 2)
    like, zero = node.outputs[0], _number(e, node.outputs[0], 0)
    size, divisor = e.op("Abs", x), e.op("Abs", y)
    # A power of two keeps the halves of a tiny or a huge divisor in range.
    up, down = (_number(e, node.outputs[0], 2.0**power) for power in (40, -40))
    is_small = e.op("Less", divisor, _number(e, node.outputs[0], 1))
    scale, unscale = e.op("Where", is_small, up, down), e.op("Where", is_small, down, up)
    unit = e.op("Mul", divisor, scale)

    rest = e.op("Mul", size, scale)
    for _ in range(3):  # each round takes over 20 bits off the quotient
        rest = _less_product(e, like, rest, _truncated(e, _quotient(e, like, rest, unit), zero), unit)
    rest = e.op("Where", e.op("Less", rest, zero), e.op("Add", rest, unit), rest)
    rest = e.op("Where", e.op("Less", size, divisor), size, e.op("Mul", rest, unscale))
    return e.op("Where", e.op("Less", x, zero), e.op("Neg", rest), rest)


def _exp(e: Expansion, node: ir.Node) -> ir.Value:
    """Its own gives infinity for NaN, and from 88.4 on."""
    x = node.inputs[0]
    one, edge, euler = (_number(e, node.outputs[0], number) for number in (1, 88, math.e))
    high = e.op("Add", e.op("Mul", e.op("Exp", e.op("Sub", x, one)), euler), x)
    return e.op("Where", e.op("Less", x, edge), e.op("Exp", x), high)


def _erf(e: Expansion, node: ir.Node) -> ir.Value:
    """Its own errs by 1e-7 however small the result, so near zero this is a series."""
    x, slope = node.inputs[0], 2 / math.sqrt(math.pi)
    edge, *terms = (_number(e, node.outputs[0], n) for n in (0.01, slope, -slope / 3, slope / 10))
    square = e.op("Mul", x, x)
    series = e.op("Add", terms[0], e.op("Mul", square, e.op("Add", terms[1], e.op("Mul", square, terms[2]))))
    return e.op("Where", e.op("Less", square, edge), e.op("Mul", x, series), e.op("Erf", x))


def _softplus(e: Expansion, node: ir.Node) -> ir.Value:
    """Its own loses a small result, and so Mish its negative tail. There this is the series of log1p."""
    x = node.inputs[0]
    edge, one, half, third = (_number(e, node.outputs[0], number) for number in (-4, 1, 1 / 2, 1 / 3))
    small = e.op("Exp", x)
    series = e.op("Sub", one, e.op("Mul", small, e.op("Sub", half, e.op("Mul", small, third))))
    return e.op("Where", e.op("Less", x, edge), e.op("Mul", small, series), e.op("Softplus", x))


def _scalar(value: ir.Value | None) -> float | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def _is_float(node: ir.Node) -> bool:
    return (dtype := node.outputs[0].dtype) is not None and dtype.is_floating_point()


def _disguised(e: Expansion, like: ir.Value, factor: ir.Value, x: ir.Value) -> ir.Value:
    """A factor of `x` as a tensor. Unfused, it multiplies by a scalar as `x * factor + 0`, which drops -0."""
    if _scalar(factor) is None:
        return factor
    return e.op("Where", e.op("Equal", x, x), factor, _number(e, like, math.nan))


def _divides_by(node: ir.Node, operand: int) -> bool:
    if node.op_type == "Pow":
        return operand == 0 and ((exponent := _scalar(node.inputs[1])) is None or exponent < 0)
    return (node.op_type, operand) in (("Div", 1), ("Reciprocal", 0))


def _divisors(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose zero may be divided by, so that its sign chooses between the infinities."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type not in _SIGNED:
            continue
        if node.op_type in ("Add", "Sub") and any(map(_scalar, node.inputs)):  # such as an epsilon
            continue
        uses = [use for output in node.outputs for use in output.uses()]
        if any(reader in found or _divides_by(reader, index) for reader, index in uses):
            found.add(node)
    return found


def rules(graph: ir.Graph) -> dict[str, Rule]:
    """An operator pays for its last bit, or for the sign of a zero, only where that matters."""
    divisors = {node for node in _divisors(graph) if _is_float(node)}
    decisive: set[ir.Node] = set()  # the nodes whose last bit may choose between results that are far apart
    for node in reversed(graph):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        if node.op_type not in _MATMULS and any(
            x in decisive or x.op_type in _JUMPS | _EDGES for x in readers
        ):
            decisive.add(node)

    def divide(e: Expansion, node: ir.Node) -> ir.Value | None:
        like, (x, y) = node.outputs[0], operands(node, 2)
        y = _disguised(e, like, y, x) if node in divisors else y
        if node in decisive and _is_float(node):
            return _quotient(e, like, x, y)
        return e.op("Div", x, y) if y is not node.inputs[1] else None

    def multiply(e: Expansion, node: ir.Node) -> ir.Value | None:
        if node not in divisors:
            return None
        x, factor = sorted(operands(node, 2), key=lambda each: _scalar(each) is not None)
        disguised = _disguised(e, node.outputs[0], factor, x)
        return None if disguised is factor else e.op("Mul", x, disguised)

    def negate(e: Expansion, node: ir.Node) -> ir.Value | None:
        """It also subtracts by adding a product with -1."""
        if node not in divisors:
            return None
        like, x = node.outputs[0], node.inputs[-1]
        assert x is not None
        negated = e.op("Mul", x, _disguised(e, like, _number(e, like, -1), x))
        return e.op("Add", node.inputs[0], negated) if node.op_type == "Sub" else negated

    return {
        # Its own are true of NaN.
        "Greater": lambda e, node: e.op("Less", *node.inputs[::-1]),
        "GreaterOrEqual": lambda e, node: e.op("LessOrEqual", *node.inputs[::-1]),
        # Fused with other operators on AVX2, its own overwrites its operand.
        "IsNaN": lambda e, node: e.op("Not", e.op("Equal", node.inputs[0], node.inputs[0])),
        "Div": divide,
        "Mul": multiply,
        "Neg": negate,
        "Sub": negate,
        "Mod": _fmod,
        "Exp": _exp,
        "Erf": _erf,
        "Softplus": _softplus,
    }
