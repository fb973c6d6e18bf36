"""Keeps the digits of sigmoid and SiLU in the far negative tail, where the CPU provider's Sigmoid has none.

It errs by 2e-7 however small the result is. Inside a convolutional network the next matmul sums such results,
so there that is a rounding error, and only Sigmoid lets the engine keep its blocked layout.
"""

import onnx_ir as ir

from qplan.backends.common.expansion import Expansion, Rule

_SUMS = {"Conv", "ConvTranspose", "Linear", "MatMul", "QuantizeLinear", "ExpertSum"}
# These pass an error on without making it larger against their other results.
_CARRIERS = {
    *("Mul", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"),
    *("Concat", "Slice", "Split", "Reshape", "Transpose", "Pad", "Gather", "Expand", "Identity"),
}


def _between_convolutions(graph: ir.Graph) -> set[ir.Node]:
    """The nodes on images whose results only matmuls read, in the end."""
    summed: set[ir.Node] = set()
    for node in reversed(graph):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        if readers and all(x.op_type in _SUMS or (x.op_type in _CARRIERS and x in summed) for x in readers):
            summed.add(node)
    return {node for node in summed if (x := next(iter(node.inputs), None)) and len(x.shape or ()) == 4}


def rules(graph: ir.Graph, activation: Rule) -> dict[str, Rule]:
    """`activation` is the rule for those that need nothing."""
    fused = _between_convolutions(graph)

    def divisor(e: Expansion, x: ir.Value | None) -> ir.Value:
        one = e.constant(1, ((x and x.dtype) or ir.DataType.FLOAT).numpy().type)
        return e.op("Add", e.op("Exp", e.op("Neg", x)), one)

    def sigmoid(e: Expansion, node: ir.Node) -> ir.Value | None:
        return None if node in fused else e.op("Reciprocal", divisor(e, node.inputs[0]))

    def silu(e: Expansion, node: ir.Node) -> ir.Value | None:
        if node in fused or node.attributes.get_string("kind") != "silu":
            return activation(e, node)
        return e.op("Div", node.inputs[0], divisor(e, node.inputs[0]))

    return {"Sigmoid": sigmoid, "Activation": silu}
