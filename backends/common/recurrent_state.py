"""Passes recurrent state through a graph, for the two engines that read ONNX.

Each state `i` is the input `state.i.past` and the output `state.i.present`, [sequences, *its shape].
A pass is one sequence of many tokens, or many of one.
"""

from typing import Any

import onnx_ir as ir

from qplan.backends.common.expansion import Expansion
from qplan.data.stage import dims_of


def with_state(
    e: Expansion, node: ir.Node, op_type: str, before: list[Any], after: list[Any], **attributes: Any
) -> ir.Value:
    """Calls an operator that takes the node's state between `before` and `after`, and returns it second."""
    index = node.attributes["state"].as_int()
    past = e.input(f"state.{index}.past", ir.DataType.FLOAT, ["sequences", *e.stage.recurrent[index].shape])
    sequences = e.op("Shape", past, end=1)

    def by_sequence(x: ir.Value | None) -> ir.Value | None:
        if x is None or x.const_value is not None or x.shape is None or len(x.shape) != 3:
            return x
        return e.op("Reshape", x, e.op("Concat", sequences, e.constant([-1, dims_of(x)[2]]), axis=0))

    y, present = e.node(op_type, [*map(by_sequence, before), past, *map(by_sequence, after)], attributes, 2)
    present.name, present.type, present.shape = f"state.{index}.present", past.type, past.shape
    e.stage.graph.outputs.append(present)
    return e.op("Reshape", y, e.constant([1, -1, dims_of(node.outputs[0])[2]]))
