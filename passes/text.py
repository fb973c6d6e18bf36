"""A graph as text: one line for each node, with no weight's values, path or address in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch.fx import Node

from qplan.data.stage import StageGraph
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, expression, scope, value


def program_text(program: Program, layers: Sequence[LayerNodes] = ()) -> str:
    """Equal for two programs only if they differ in nothing but their weights' values."""
    names = {symbol: sympy.Symbol(name, **symbol.assumptions0) for symbol, name in program.axis_names.items()}
    starts = {layer.nodes[0]: index for index, layer in enumerate(layers) if layer.nodes}
    lines = [f"input {spec}{'' if spec.fill is None else f' or {spec.fill}'}" for spec in program.inputs]
    lines += [f"context {program.max_context}"] if program.autoregressive else []
    lines += [f"source {program.encoder_input}"] if program.encoder_input else []
    lines += [f"positions in the keys of {path}" for path in program.positions_in_keys]
    for node in program.graph.nodes:
        if (index := starts.get(node)) is not None:
            live = _form(list(layers[index].live_after), names)
            lines.append(f"\nlayer {index} {layers[index].name} -> {live}")
        lines.append(_line(program, node, names))
    return "\n".join(lines) + "\n"


def _line(program: Program, node: Node, names: Mapping[Any, Any]) -> str:
    if node.op == "output":
        pairs = zip(program.output_names, program.outputs, strict=True)
        return f"return {', '.join(f'{name}=%{result.name}' for name, result in pairs)}"
    if node.op == "call_function":
        given = [_form(item, names) for item in node.args]
        given += [f"{key}={_form(item, names)}" for key, item in node.kwargs.items()]
        operator = node.target if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__  # type: ignore[union-attr]
        made = f"{operator}({', '.join(given)})"
    else:
        made = f"{'input' if node.op == 'placeholder' else 'weight'} {node.target}"
    if quantised := program.quantised.get(node):
        made += f" as {quantised.precision}" + (
            "" if quantised.scales is None else f" in groups of {quantised.group}"
        )
        made += ", rotated" * quantised.rotated
    if params := program.activations.get(node):
        made += f" as uint8 with scale {params.scale!r} and zero {params.zero}"
    return f"%{node.name}: {_form(value(node), names)} = {made}{f'  # {scope(node)}' if scope(node) else ''}"


def _form(item: Any, names: Mapping[Any, Any]) -> str:
    if isinstance(item, Node):
        return f"%{item.name}"
    if isinstance(item, torch.Tensor):
        return _form(item.dtype, names) + _form(item.shape, names)
    if isinstance(item, list | tuple):
        return f"[{', '.join(_form(part, names) for part in item)}]"
    if isinstance(item := expression(item), sympy.Basic):
        return str(item.xreplace(names))
    return repr(item) if isinstance(item, str) else str(item).removeprefix("torch.")


def stage_text(stage: StageGraph) -> str:
    return "\n".join(_stage_lines(stage)) + "\n"


def _stage_lines(stage: StageGraph) -> Iterator[str]:
    def typed(tensor: ir.Value) -> str:
        if tensor.dtype is None or tensor.shape is None:
            return f"%{tensor.name}"
        return f"%{tensor.name}: {tensor.dtype.numpy().name}[{', '.join(map(str, tensor.shape))}]"

    yield from (f"{state}" for state in (*stage.caches, *stage.states))
    yield from (f"{typed(tensor)} = input" for tensor in stage.graph.inputs)
    for tensor in stage.graph.initializers.values():
        quantised, known = stage.quantised.get(tensor), tensor.const_value
        if isinstance(known, ir.Tensor) and known.size <= 16:
            yield f"{typed(tensor)} = {known.numpy().tolist()}"
        else:
            yield f"{typed(tensor)} = weight{f' as {quantised.precision}' if quantised else ''}"
    for node in stage.graph:
        given = ["None" if operand is None else f"%{operand.name}" for operand in node.inputs]
        given += [f"{name}={attribute.value!r}" for name, attribute in node.attributes.items()]
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        yield f"{', '.join(map(typed, node.outputs))} = {operator}({', '.join(given)})"
    yield f"return {', '.join(f'%{tensor.name}' for tensor in stage.graph.outputs)}"
