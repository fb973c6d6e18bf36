"""Rules for products and convolutions. Each takes the pointwise operators that follow it into its kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels import matmul
from qplan.backends.tvm.rules import Rule
from qplan.data.stage import dims_of, dtype_of


def _packed(f: Function, weight: ir.Value) -> Any:
    """[N, K], or a filter [N, C, *window] read with its channels last, as [panels, K, panel]."""
    panel = f.isa.panel

    def pack(array: np.ndarray) -> np.ndarray:
        matrix = np.moveaxis(array, 1, -1).reshape(len(array), -1)
        if len(matrix) % panel:
            matrix = np.pad(matrix, ((0, -len(matrix) % panel), (0, 0)))
        return matrix.reshape(-1, panel, matrix.shape[1]).transpose(0, 2, 1)

    return f.weight(weight, "packed", pack)


def _epilogue(
    f: Function, node: ir.Node, get: Callable[[ir.Value], Any]
) -> tuple[list[ir.Value], tuple[str, ...], list[Any]]:
    """The values that the kernel takes on, their steps, and for each step its other operand or None."""
    chain, steps = [node.outputs[0]], []
    others: list[Any] = []
    while len(uses := chain[-1].uses()) == 1:
        user, position = next(iter(uses))
        if user.op_type == "Activation":
            steps.append(user.attributes["kind"].as_string())
            others.append(None)
        elif user.op_type in ("Add", "Mul") and user.outputs[0].shape == chain[-1].shape:
            other = user.inputs[1 - position]
            if other is None or other not in f.values or other.shape != chain[-1].shape:
                break
            steps.append(user.op_type)
            others.append(get(other))
        else:
            break
        chain.append(user.outputs[0])
    return chain, tuple(steps), others


def _linear(f: Function, node: Any) -> Any:
    x, weight, *bias = node.inputs
    chain, steps, others = _epilogue(f, node, f.get)
    arguments = [f.get(x), _packed(f, weight), f.get(bias[0]) if bias else None, *others]
    result = f.call(matmul.linear, arguments, f.shape_of(chain[-1]), steps)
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

    def pack(matrix: Any) -> Any:
        *batch, depth, columns = matrix.shape

        def element(*index: Any) -> Any:
            column = index[-3] * panel + index[-1]
            return tirx.if_then_else(column < columns, matrix[(*index[:-3], index[-2], column)], 0.0)

        return te.compute([*batch, (columns + panel - 1) // panel, depth, panel], element, name="pack")

    return f.call(matmul.batched, [left, f.blocks.emit_te(pack, right)], shape)


def _convolution(f: Function, node: Any) -> Any:
    x, weight, *bias = node.inputs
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
    chain, steps, others = _epilogue(f, node, channels_last)
    batch, channels, *space = f.shape_of(chain[-1])
    arguments = [source, _packed(f, weight), f.get(bias[0]) if bias else None, *others]
    settings = (steps, tuple(dims_of(weight)[2:]), strides, dilations)
    f.channels_last[chain[-1]] = f.call(matmul.convolution, arguments, [batch, *space, channels], *settings)
    # This transposition is dead code whenever only convolutions read the result.
    result = f.emit(relax.op.permute_dims(f.channels_last[chain[-1]], [0, rank - 1, *range(1, rank - 1)]))
    f.values |= dict.fromkeys(chain, result)
    return result


def _gather(f: Function, node: Any) -> Any:
    """Indices wrap around, which serves negative ones and keeps a wrong one inside the tensor."""
    table, indices = node.inputs
    axis = node.attributes.get_int("axis")
    if axis != 0 or not any(use.node.op_type == "Linear" and use.idx == 1 for use in table.uses()):
        return f.emit(relax.op.take(f.get(table), f.get(indices), axis, mode="wrap"))
    (rows, width), panel = dims_of(table), f.isa.panel

    def tied_embedding(packed: Any, ids: Any) -> Any:
        def element(*index: Any) -> Any:
            row = ids[index[:-1]] % rows
            return packed[row // panel, index[-1], row % panel]

        return te.compute([*ids.shape, width], element, name="lookup")

    return f.blocks.emit_te(tied_embedding, _packed(f, table), f.get(indices))


RULES: dict[str, Rule] = {"Linear": _linear, "MatMul": _matmul, "Conv": _convolution, "Gather": _gather}
