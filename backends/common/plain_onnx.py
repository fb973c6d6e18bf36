"""Rewrites qplan's operators as ONNX ones and saves the model: what the two ONNX readers have in common."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from qplan.backends.common import quantised_weights, sizes, weights
from qplan.backends.common.expansion import Expansion, Rule
from qplan.data.stage import Cache, dims_of

_IR_VERSIONS = {21: 10, 23: 11}  # by opset


def expand(e: Expansion) -> None:
    """Applies the rules. Afterwards nothing reads the float32 form of a quantised weight."""
    e.replace_nodes()
    for weight in e.stage.quantised:
        # Each reader gets operators of its own: OpenVINO does not fuse those that are shared.
        for reader, index in weight.uses():
            e.anchor = reader
            reader.replace_input_with(index, quantised_weights.widened(e, weight))


def split_and_rotate(
    e: Expansion, cache: Cache, qkv: ir.Value, positions: ir.Value, cos: ir.Value | None, sin: ir.Value | None
) -> list[ir.Value]:
    """A CachedAttention's q, k and v as [B, heads, T, D], with rope applied."""
    counts = (cache.heads, cache.kv_heads, cache.kv_heads)
    parts = e.node("Split", [qkv, e.constant([count * cache.head_size for count in counts])], {"axis": 2}, 3)
    q, k, v = (e.split_heads(part, count, cache.head_size) for part, count in zip(parts, counts, strict=True))
    if cos is None:
        return [q, k, v]
    rows = [e.op("Unsqueeze", e.op("Gather", table, positions), e.constant([1])) for table in (cos, sin)]
    cos, sin = (e.op("Concat", half, half, axis=-1) for half in rows)
    half = cache.head_size // 2

    def rotate(x: ir.Value) -> ir.Value:
        first, second = (
            e.op("Slice", x, *(e.constant([n]) for n in (start, stop, 3, 1)))
            for start, stop in ((0, half), (half, np.iinfo(np.int64).max))
        )
        turned = e.op("Concat", e.op("Mul", second, e.constant(-1, np.float32)), first, axis=-1)
        return e.op("Add", e.op("Mul", x, cos), e.op("Mul", turned, sin))

    return [rotate(q), rotate(k), v]


def _activation(e: Expansion, node: ir.Node) -> ir.Value:
    x, kind = node.inputs[0], node.attributes.get_string("kind")
    if kind == "relu":
        return e.op("Relu", x)
    if kind == "silu":
        return e.op("Mul", x, e.op("Sigmoid", x))
    return e.op("Gelu", x, approximate="tanh" if kind == "gelu_tanh" else "none")


def _sizes(e: Expansion, node: ir.Node) -> ir.Value:
    axes: dict[str, ir.Value] = {}
    for source in e.stage.graph.inputs:
        for index, dim in enumerate(dims_of(source)):
            if isinstance(dim, str) and dim not in axes:  # those that go unused are removed on saving
                axes[dim] = e.op("Shape", source, start=index, end=index + 1)

    def apply(op_type: str, left: ir.Value, right: ir.Value) -> ir.Value:
        if op_type == "FloorDiv":  # Div rounds towards zero
            return e.op("Div", e.op("Sub", left, e.op("Mod", left, right)), right)
        return e.op(op_type, left, right)

    dims = node.attributes.get_strings("dims") or ()
    return e.op(
        "Concat", *(sizes.evaluate(dim, axes, lambda n: e.constant([n]), apply) for dim in dims), axis=0
    )


RULES: dict[str, Rule] = {"Activation": _activation, "Sizes": _sizes}


def save(graph: ir.Graph, path: Path, inline_bytes: int = weights.INLINE_BYTES) -> None:
    """Large weights go to side files, so a stage can pass protobuf's 2 GB."""
    model = ir.Model(graph, ir_version=_IR_VERSIONS[graph.opset_imports[""]], producer_name="qplan")
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    large = {
        weight: tensor
        for weight in graph.initializers.values()
        if (tensor := weight.const_value) is not None and tensor.nbytes > inline_bytes
        if not isinstance(tensor, ir.ExternalTensor)
    }
    contents = (
        np.frombuffer(tensor.tobytes(), np.uint8) if tensor.dtype.bitwidth < 8 else tensor.numpy()
        for tensor in large.values()
    )
    for (weight, tensor), file in zip(large.items(), weights.store_all(contents, path.parent), strict=True):
        shape, name = ir.Shape(tensor.shape.numpy()), str(weight.name)
        weight.const_value = ir.ExternalTensor(
            file, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name, base_dir=path.parent
        )
    ir.save(model, path)
