"""Gives a decoder's tokens the shape [sequences, new, width], from one attention through to the next.

ONNX Runtime's attention takes no other. The operators between two of them treat each token alone, so they
take either, and need no Reshape around them.
"""

import onnx_ir as ir

from qplan.backends.common.expansion import Expansion

_POINTWISE = {"Activation", "Add", "Sub", "Mul", "Div", "Tanh", "Sigmoid"}
_NORMS = {"RMSNormalization", "LayerNormalization"}


def regroup(e: Expansion, sequences: ir.Value) -> None:
    """`sequences` is a vector with an element for each. A pass is one of many tokens, or many of one."""
    grouped: set[ir.Value] = set()
    twins: dict[ir.Value, ir.Value] = {}  # the same tokens in the other shape

    def twin(value: ir.Value) -> ir.Value:
        if value not in twins:
            assert value.shape is not None
            rest = list(value.shape[2:])
            leading = e.constant([1]) if value in grouped else e.op("Shape", sequences)
            result = twins[value] = e.op(
                "Reshape", value, e.op("Concat", leading, e.constant([-1, *rest]), axis=0)
            )
            result.type = value.type
            result.shape = ir.Shape([*((1, "tokens") if value in grouped else ("sequences", "new")), *rest])
        return twins[value]

    for node in list(e.stage.graph):
        e.anchor = node
        own = [
            (index, value) for index, value in enumerate(node.inputs) if value in grouped or _is_tokens(value)
        ]
        inside = node.op_type == "CachedAttention" or (
            any(value in grouped for _, value in own) and _treats_tokens_alone(node, dict(own))
        )
        for index, value in own:
            if value is not None and (value in grouped) != inside:
                node.replace_input_with(index, twin(value))
        if inside:
            result = node.outputs[0]
            assert result.shape is not None
            result.shape = ir.Shape(["sequences", "new", result.shape[2]])
            grouped.add(result)


def _is_tokens(value: ir.Value | None) -> bool:
    if value is None or value.shape is None:
        return False
    dims = list(value.shape)
    return dims[:2] == [1, "tokens"] and all(isinstance(dim, int) for dim in dims[2:])


def _treats_tokens_alone(node: ir.Node, own: dict[int, ir.Value | None]) -> bool:
    if node.op_type == "Linear":
        return True
    ranks_fit = all(
        value.shape is not None and (len(value.shape) == 3 if index in own else len(value.shape) <= 1)
        for index, value in enumerate(node.inputs)
        if value is not None
    )
    along_width = node.op_type in _NORMS and node.attributes.get_int("axis") == -1
    return ranks_fit and _is_tokens(node.outputs[0]) and (node.op_type in _POINTWISE or along_width)
