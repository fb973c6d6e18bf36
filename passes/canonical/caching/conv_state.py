"""Finds causal convolutions over a decoder's tokens, and makes the earlier rows that each reads its state."""

from typing import Any

from torch.fx import Node

from qplan.passes import ops
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, scope, shape, value


def recognise_conv_state(program: Program) -> None:
    """Any other convolution over tokens is left, for `state.refuse_other_state` to refuse."""
    if not program.autoregressive:
        return
    keys: list[str] = []
    recurrent = bool(calls(program, ops.linear_attention))
    for node in calls(program, aten.convolution.default):
        if found := _causal_ends(node, program.symbol("tokens")):
            key = f"{scope(node)}.history"
            keys.append(f"{key}#{len(keys)}" if key in keys else key)
            source, result = found
            if recurrent and _is_depthwise(node):
                _convolve_in_place(program, node, source, result, keys[-1])
            else:
                result.replace_all_uses_with(_convolved(program, node, source, keys[-1]))


def _causal_ends(node: Any, tokens: Any) -> tuple[Node, Node] | None:
    """The [1, channels, tokens] that go in and come out, if zeros stand before the first token."""
    x, weight, _, stride, padding, dilation, transposed, _, _ = arguments(node).values()
    if len(shape(node)) != 3 or transposed or stride != [1] or not is_constant(weight):
        return None
    before = padding[0]
    if is_call(x, aten.constant_pad_nd.default):
        x, (left, right, *others), fill = arguments(x).values()
        if fill or any(others) or not all(isinstance(pad, int) and pad >= 0 for pad in (left, right)):
            return None
        before += left
    if not before or before != (shape(weight)[2] - 1) * dilation[0] or shape(x)[::2] != (1, tokens):
        return None
    if shape(node)[2] == tokens:
        return x, node
    trimmed = next(iter(node.users))
    if len(node.users) > 1 or not is_call(trimmed, aten.slice.Tensor):
        return None
    _, _, start, _, step = arguments(trimmed).values()
    return (x, trimmed) if shape(trimmed) == (*shape(node)[:2], tokens) and not start and step == 1 else None


def _is_depthwise(node: Node) -> bool:
    given = arguments(node)
    return given["dilation"] == [1] and shape(given["weight"])[:2] == (given["groups"], 1)


def _convolve_in_place(program: Program, node: Node, source: Node, result: Node, key: str) -> None:
    """Beside a recurrence, rows to rewind over are of no use, so only those that it reads are kept."""
    new, given = Rewrite(program, node), arguments(node)
    channels, _, taps = shape(given["weight"])
    reader, *others = result.users
    silu = not others and is_call(reader, aten.silu.default)
    by_tap = new.call(aten.permute.default, new.reshape(given["weight"], (channels, taps)), [1, 0])
    x = new.call(aten.permute.default, source, [0, 2, 1])
    y = new.call(ops.causal_conv, x, by_tap, given["bias"], silu, program.placeholder("positions"), key)
    (reader if silu else result).replace_all_uses_with(new.call(aten.permute.default, y, [0, 2, 1]))


def _convolved(program: Program, node: Node, source: Node, key: str) -> Node:
    new = Rewrite(program, node)
    _, weight, bias, _, _, (dilation,), _, _, groups = arguments(node).values()
    (_, channels, tokens), (outputs, _, taps) = value(source).shape, shape(weight)
    x = new.call(aten.permute.default, source, [0, 2, 1])
    lags = [dilation * lag for lag in range(taps - 1, 0, -1)]
    earlier = new.call(ops.conv_state, x, program.placeholder("positions"), key, lags)
    rows = new.call(aten.cat.default, [earlier, new.reshape(x, (1, tokens, 1, channels))], 2)
    if groups == channels == outputs:  # engines are slow at convolving many images of one pixel
        by_tap = new.call(aten.permute.default, new.reshape(weight, (channels, taps)), [1, 0])
        y = new.call(aten.sum.dim_IntList, new.call(aten.mul.Tensor, rows, by_tap), [2])
        y = y if bias is None else new.call(aten.add.Tensor, y, bias)
    else:
        windows = new.call(aten.permute.default, new.reshape(rows, (tokens, taps, channels)), [0, 2, 1])
        y = new.call(aten.convolution.default, windows, weight, bias, [1], [0], [1], False, [0], groups)
    return new.call(aten.permute.default, new.reshape(y, (1, tokens, outputs)), [0, 2, 1])
