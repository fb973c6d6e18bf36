"""Translates a stage graph to Relax. Operators without a rule go through TVM's own ONNX converters."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

from qplan.backends.tvm import arithmetic, matmuls, matrices, portable, reductions, rules
from qplan.backends.tvm.function import Function, Stored
from qplan.backends.tvm.isa import Isa
from qplan.data.stage import EXPORTED, OPSET, StageGraph
from qplan.data.target import PREFILL_CHUNK
from qplan.errors import QplanError, first_line


def lower(
    stage: StageGraph, isa: Isa, folder: Path, stored: Stored, gpu: bool = False
) -> tuple[Any, list[dict[str, object]]]:
    """Returns the module, and the weight files in the order that `main` takes them."""
    own, widen_for = (portable.MATMULS, portable.widen_for) if gpu else (matmuls.RULES, matrices.widen_for)
    table = {**rules.RULES, **(portable.RULES if gpu else {})}
    # These take any form that ONNX allows. A GPU sums in a tree, and is slow with float64.
    general = {**arithmetic.RULES, **reductions.rules("float32" if gpu else "float64")}
    f = Function(stage, isa, folder, stored)
    importer = ONNXGraphImporter({}, {})
    importer.bb = f.blocks
    # Each call checks only these: the inputs and the tokens' slots. Kernels check their own arguments.
    attributes: dict[str, object] = {"num_input": len(stage.graph.inputs) + bool(f.caches or f.states)}
    if gpu and stage.max_context:  # scratch is then sized once, not again for every length
        tokens = min(stage.max_context, PREFILL_CHUNK)
        attributes["tir_var_upper_bound"] = {"tokens": tokens, "rows": tokens, "past": stage.max_context + 1}
    with f.blocks.function("main", attrs=attributes), _closing_on_error(f.blocks):
        f.name_sizes()
        with f.blocks.dataflow():
            for node in stage.graph:
                if node.outputs[0] in f.values:  # an earlier kernel took it on as its epilogue
                    continue
                kind = "" if node.doc_string == EXPORTED else node.op_type
                result = own[kind](f, node) if kind in own else None  # these alone read quantised weights
                if result is None:
                    widen_for(f, node)
                    result = table[kind](f, node) if kind in table else None
                if result is None and node.op_type in general:
                    result = general[node.op_type](f, node)
                    result = None if result is None else _as_traced(f, node.outputs[0], result)
                if result is None:
                    _convert(f, importer, node)
                elif node.outputs[0] not in f.values:
                    f.values[node.outputs[0]] = result
            outputs = f.blocks.emit_output(relax.Tuple([*map(f.output, stage.graph.outputs)]))
        f.blocks.emit_func_output(outputs, f.parameters)
    return f.blocks.get(), f.weight_files


@contextlib.contextmanager
def _closing_on_error(blocks: Any) -> Iterator[None]:
    """TVM prints a warning of its own if a builder is dropped with a block still open."""
    try:
        yield
    except BaseException:
        blocks._end_block()
        raise


def _convert(f: Function, importer: Any, node: ir.Node) -> None:
    if node.op_type in ("Unique", "NonZero"):  # it would call back into Python
        raise _refusal(node, "the size of its result depends on the data")
    attributes = importer._parse_attr(ir.serde.serialize_node(node).attribute)
    attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.outputs)}
    inputs = onnx_input(None if value is None else f.get(value) for value in node.inputs)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = importer._convert_operator(node.op_type, inputs, attributes, OPSET)
    except Exception as error:
        raise _refusal(node, first_line(error)) from error
    several = isinstance(result, relax.Tuple) or isinstance(getattr(result, "ty", None), relax.TupleType)
    parts = (
        [f.emit(relax.TupleGetItem(result, index)) for index in range(len(node.outputs))]
        if several
        else [result]
    )
    if any(value.uses() for value in node.outputs[len(parts) :]):
        raise _refusal(node, "it gives only the first result")
    for value, part in zip(node.outputs, parts, strict=False):
        f.values[value] = _as_traced(f, value, part)


def _refusal(node: ir.Node, cause: str) -> QplanError:
    origin = f", from {node.meta['origin']}" if "origin" in node.meta else ""
    return QplanError(
        f"TVM cannot compile the operator {node.op_type}{origin} ({cause});"
        " put its layer on an onnx or openvino device"
    )


def _as_traced(f: Function, value: ir.Value, result: Any) -> Any:
    """Restates a result's type where TVM's inference knows less than the trace did."""
    if value.shape is None or isinstance(result, tvm.ir.GenericConst):
        return result
    if isinstance(result.ty, relax.TensorType) and tvm_ffi.structural_equal(result.ty, f.type_of(value)):
        return f.emit(result)
    return f.restated(result, value)
