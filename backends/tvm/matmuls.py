"""Rules for matmuls and convolutions. Each takes the operators around it into its kernel."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from tvm import relax, te, tirx

from qplan.backends.common.expansion import operands
from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels import experts, matmul
from qplan.backends.tvm.kernels.matmul import MatmulStep, Matrix
from qplan.backends.tvm.matrices import is_multiplied, matrix, rows_of
from qplan.backends.tvm.rules import Rule, is_row_norm, norm_of, scale_and_zero_point, snapped
from qplan.data.stage import EXPERTS, EXPORTED, dims_of, dtype_of


def _epilogue(
    f: Function, node: ir.Node, get: Callable[[ir.Value], Any]
) -> tuple[list[ir.Value], tuple[MatmulStep, ...]]:
    """The values that the kernel takes on, with its result last, and the steps that lead there."""
    chain, steps = [node.outputs[0]], []
    while len(uses := chain[-1].uses()) == 1:
        user, position = next(iter(uses))
        if user.op_type == "Activation":
            steps.append(MatmulStep(user.attributes["kind"].as_string()))
        elif (restored := snapped(user)) is not None:
            steps.append(MatmulStep("Snap", scale_and_zero_point(user)))
            chain.append(user.outputs[0])
            user = restored
        elif user.op_type in ("Add", "Mul") and user.outputs[0].shape == chain[-1].shape:
            other = user.inputs[1 - position]
            if other is None or other.shape != chain[-1].shape:
                break
            if other in f.values:
                steps.append(MatmulStep(user.op_type, get(other)))
            elif _is_sibling(node, other):
                steps.append(MatmulStep(user.op_type, _weights_of(f, other.producer())))
                chain.insert(0, other)
            else:
                break
        else:
            break
        chain.append(user.outputs[0])
    return chain, tuple(steps)


def _is_sibling(node: ir.Node, value: Any) -> bool:
    """Whether it is another matmul of the same input, as in a gated unit, that nothing else reads."""
    source = value.producer()
    if source is None or source.op_type != node.op_type or len(value.uses()) != 1:
        return False
    if node.op_type == "ExpertLinear":
        return source.inputs[:3:2] == node.inputs[:3:2]
    return node.op_type == "Linear" and source.inputs[0] is node.inputs[0]


def _weights_of(f: Function, node: Any) -> Matrix:
    if node.op_type not in EXPERTS:
        return matrix(f, *node.inputs[1:])
    bias = operands(node, 5)[3 if node.op_type == "ExpertLinear" else 4]
    return matrix(f, node.inputs[1], bias, node.attributes.get_int("experts"))


def _matrix_of(f: Function, node: Any) -> Matrix:
    found, source = matrix(f, *node.inputs[1:]), node.inputs[0].producer()
    rounded = source is not None and source.op_type == "DequantizeLinear" and source.doc_string != EXPORTED
    return found._replace(params=scale_and_zero_point(source)) if rounded and found.layout.integer else found


def _linear(f: Function, node: Any) -> Any:
    x, how = node.inputs[0], None
    chain, steps = _epilogue(f, node, f.get)
    source = x.producer()
    # A norm that only this kernel reads moves into it, and its own kernel becomes dead code.
    readers = [use.node.op_type == "Linear" and use.node.outputs[0] in chain for use in x.uses()]
    if is_row_norm(source) and all(readers):
        x, how = source.inputs[0], norm_of(f, source)
    result = f.call(matmul.linear, f.shape_of(chain[-1]), f.get(x), how, _matrix_of(f, node), steps)
    f.values |= dict.fromkeys(chain, result)
    return result


def _experts(f: Function, node: Any) -> Any:
    x, _, chosen, shares = operands(node, 4)
    chain, steps = _epilogue(f, node, f.get)
    kernel, more = (
        (experts.expert_sum, [f.get(shares)]) if node.op_type == "ExpertSum" else (experts.expert_linear, [])
    )
    routing = experts.Routing(f.get(chosen), node.attributes.get_int("experts"))
    result = f.call(kernel, f.shape_of(chain[-1]), f.get(x), routing, *more, _weights_of(f, node), steps)
    f.values |= dict.fromkeys(chain, result)
    return result


def _matmul(f: Function, node: Any) -> Any:
    a, b = node.inputs
    if dtype_of(a) != "float32" or min(len(dims_of(a)), len(dims_of(b))) < 2:
        return None
    shape, panel = f.shape_of(node.outputs[0]), f.isa.panel
    left, right = (
        f.get(x) if dims_of(x)[:-2] == dims_of(node.outputs[0])[:-2]
        else f.emit(relax.op.broadcast_to(f.get(x), [*shape[:-2], *f.shape_of(x)[-2:]]))
        for x in (a, b)
    )  # fmt: skip

    def pack(source: Any) -> Any:
        *batch, depth, columns = source.shape

        def element(*index: Any) -> Any:
            column = index[-3] * panel + index[-1]
            return tirx.if_then_else(column < columns, source[(*index[:-3], index[-2], column)], 0.0)

        return te.compute([*batch, (columns + panel - 1) // panel, depth, panel], element, name="pack")

    return f.call(matmul.batched, shape, left, f.blocks.emit_te(pack, right))


def _convolution(f: Function, node: Any) -> Any:
    x, weight = node.inputs[:2]
    if node.attributes.get_int("group") != 1 or weight.const_value is None:
        return None
    rank = len(dims_of(x))

    def channels_last(value: ir.Value) -> Any:
        if value not in f.channels_last:
            f.channels_last[value] = f.emit(relax.op.permute_dims(f.get(value), [0, *range(2, rank), 1]))
        return f.channels_last[value]

    strides, dilations, pads = (
        tuple(node.attributes.get_ints(name)) for name in ("strides", "dilations", "pads")
    )
    source = channels_last(x)
    if any(pads):
        widths = [width for pad in pads[: rank - 2] for width in (pad, pad)]
        source = f.emit(relax.op.nn.pad(source, [0, 0, *widths, 0, 0]))
    chain, steps = _epilogue(f, node, channels_last)
    batch, channels, *space = f.shape_of(chain[-1])
    geometry = (tuple(dims_of(weight)[2:]), strides, dilations)
    f.channels_last[chain[-1]] = f.call(
        matmul.convolution, [batch, *space, channels], source, _matrix_of(f, node), steps, geometry
    )
    # This transposition is dead code whenever only convolutions read the result.
    result = f.emit(relax.op.permute_dims(f.channels_last[chain[-1]], [0, rank - 1, *range(1, rank - 1)]))
    f.values |= dict.fromkeys(chain, result)
    return result


def _gather(f: Function, node: Any) -> Any:
    """Rows of a packed table. Indices wrap around, as in the plain rule."""
    table, indices = node.inputs
    axis = node.attributes.get_int("axis")
    if axis != 0 or len(dims_of(table)) != 2 or not (is_multiplied(table) or table in f.stage.quantised):
        return None
    return rows_of(f, table, f.get(indices), f.shape_of(node.outputs[0]))


RULES: dict[str, Rule] = {
    "Linear": _linear,
    "MatMul": _matmul,
    "Conv": _convolution,
    "Gather": _gather,
    **dict.fromkeys(EXPERTS, _experts),
}
