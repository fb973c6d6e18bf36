"""Replaces nodes of a stage's graph by rule, with other ONNX operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qplan.data.stage import Cache, StageGraph

Rule = Callable[["Expansion", ir.Node], ir.Value | None]  # None: the node stays


class Expansion:
    """Puts new nodes ahead of the node that is being replaced."""

    def __init__(self, stage: StageGraph, rules: Mapping[str, Rule]) -> None:
        self.stage, self._graph, self._rules = stage, stage.graph, rules
        self.anchor: ir.Node = stage.graph[0]
        self._inputs: dict[str, ir.Value] = {}

    def replace_nodes(self) -> None:
        for node in [node for node in self._graph if node.op_type in self._rules]:
            self.anchor = node
            old, new = node.outputs[0], self._rules[node.op_type](self, node)
            if new is not None:
                new.type, new.shape = old.type, old.shape
                old.replace_all_uses_with(new)
                self._graph.remove(node, safe=True)

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, 1)[0]

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[ir.Value]:
        domain, _, op_type = op_type.rpartition(".")
        self._graph.opset_imports.setdefault(domain, 1)
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.insert_before(self.anchor, node)
        return node.outputs

    def constant(self, numbers: Any, dtype: type = np.int64) -> ir.Value:
        return self.op("Constant", value=ir.Tensor(np.array(numbers, dtype)))

    def initializer(self, name: str, tensor: Any) -> ir.Value:
        """Added on first use of the name."""
        if name not in self._graph.initializers:
            tensor.name = name
            self._graph.register_initializer(
                ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
            )
        return self._graph.initializers[name]

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        """An input of the engine's own, added on first use."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, shape)
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def cache(self, node: ir.Node) -> tuple[int, Cache]:
        index = node.attributes.get_int("cache")
        assert index is not None
        return index, self.stage.caches[index]

    def split_heads(self, x: ir.Value, heads: int, size: int) -> ir.Value:
        """[B, T, heads * size] to [B, heads, T, size]"""
        return self.op(
            "Transpose", self.op("Reshape", x, self.constant([0, 0, heads, size])), perm=[0, 2, 1, 3]
        )

    def merge_heads(self, x: ir.Value) -> ir.Value:
        return self.op("Reshape", self.op("Transpose", x, perm=[0, 2, 1, 3]), self.constant([0, 0, -1]))


def operands(node: ir.Node, count: int) -> list[Any]:
    """The node's first inputs, with None for the optional ones that it leaves out."""
    return [*node.inputs, *[None] * count][:count]
