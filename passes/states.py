"""Describes the state that a node keeps between passes. Costing and lowering both ask here, and so agree."""

import math

from torch.fx import Node

from qplan.data.formats import FORMATS
from qplan.data.inputs import axes_of
from qplan.data.precisions import EffectivePrecisions
from qplan.data.target import PREFILL_CHUNK, Device
from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.effective_precision import cache_of
from qplan.passes.program import Program, arguments, is_call, scope, shape, size_at, value
from qplan.runtime.format.state import (
    REWIND,
    RING_BLOCK,
    ConvState,
    CrossState,
    FullCache,
    RecurrentState,
    WindowCache,
)


def state_of(
    node: Node, precisions: EffectivePrecisions, max_context: int
) -> FullCache | WindowCache | ConvState:
    """Of a cached attention or a `conv_state`, on an engine with these precisions."""
    given, width = arguments(node), shape(node)[-1]
    if is_call(node, ops.conv_state):
        return ConvState.of(given["key"], width, given["lags"])
    key, kv_heads, head_size, window = (
        given["key"],
        given["kv_heads"],
        width // given["heads"],
        given["window"],
    )
    token_bytes = math.ceil(2 * kv_heads * head_size * FORMATS[cache_of(node, precisions)].mean_bits / 8)
    # A bias by distance takes plain operators over the whole context, whatever the engine.
    if window is not None and precisions.windows != "whole" and given["bias"] is None:
        # A ring never holds more than a block of a pass beside the window. Pages hold all of it.
        in_ring = math.ceil((window - 1 + REWIND) / RING_BLOCK) * RING_BLOCK
        capacity = in_ring if precisions.windows == "ring" else window + PREFILL_CHUNK
        if capacity < max_context:
            return WindowCache(key, token_bytes, kv_heads, head_size, window, capacity)
    return FullCache(key, token_bytes, kv_heads, head_size, window)


def recurrent_state(node: Node) -> RecurrentState:
    """Of a call of a `RECURRENT` operator."""
    given = arguments(node)
    if is_call(node, ops.causal_conv):
        taps, width = map(int, shape(given["weight"]))
        return RecurrentState(given["key"], (taps - 1, width))
    size, width = int(shape(given["k"])[2]) // given["key_heads"], int(shape(node)[2]) // given["heads"]
    return RecurrentState(given["key"], (given["heads"], size, width))


def refuse_recurrence(program: Program, device: Device) -> None:
    """If the model has recurrent state, and the device's engine cannot hold it."""
    found = program.graph.find_nodes(op="call_function", target=ops.linear_attention)
    if found and (device.static_shapes or not device.on_cpu):
        raise QplanError(
            f"{device.place}: {scope(found[0])} has recurrent state, which qplan holds only on a CPU with"
            " dynamic shapes; run this model on such a device"
        )


def cross_state(program: Program, node: Node) -> CrossState:
    """Of an encoder's input or result that its decoder reads."""
    axes = axes_of(program.inputs)
    longest = {symbol: axes[name].high for symbol, name in program.axis_names.items()}
    sizes = tuple(size_at(dim, longest) for dim in shape(node))
    return CrossState(input_name(node), sizes, value(node).element_size())


def input_name(node: Node) -> str:
    """By which a stage takes the node's value."""
    return f"in.{node.target}" if node.op == "placeholder" else f"cut.{node.name}"
