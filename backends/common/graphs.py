"""Makes a stage into graphs with no state, and for a static-shape device with no dynamic size.

A decoder's stage becomes a body for each number of tokens, and a head. The head stands alone because a
prompt needs the logits of one row, and a draft of all of them. `runtime/engines/plain.py` runs them.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qplan.backends.common import sizes
from qplan.backends.common.plain_attention import expose_caches
from qplan.data.stage import StageGraph, dims_of
from qplan.errors import QplanError
from qplan.runtime.format.state import CrossState


def of_decoder(stage: StageGraph, widths: Sequence[int]) -> dict[str, StageGraph]:
    """By role: `body.WIDTH` or, with no `widths`, a dynamic `body`; and `head` in the last stage."""
    stage = expose_caches(stage, fixed=bool(widths))
    inputs, outputs = (
        {str(value.name): value for value in side} for side in (stage.graph.inputs, stage.graph.outputs)
    )
    head = {}
    if rows := inputs.pop("in.rows", None):
        (pick,) = rows.consumers()
        logits, hidden = {"out.logits": outputs.pop("out.logits")}, pick.inputs[0]
        assert hidden is not None
        outputs["hidden"], one = hidden, {"rows": 1} if widths else {}
        head["head"] = _extract(stage, "head", {"hidden": pick.outputs[0]}, logits, one)
    bodies = {f"body.{width}": {"tokens": width} for width in widths} or {"body": {}}
    return {role: _extract(stage, role, inputs, outputs, fixed) for role, fixed in bodies.items()} | head


def follows_an_encoder(stage: StageGraph) -> bool:
    """Whether it needs what no engine's own cache has: an encoder's results, or a bias by distance."""
    kept = any(isinstance(spec, CrossState) for spec in stage.states)
    biased = any(node.op_type == "CachedAttention" and any(node.inputs[4:5]) for node in stage.graph)
    return bool(stage.max_context) and (kept or biased)


def looks_ahead(stage: StageGraph) -> bool:
    """Whether an attention sees later tokens."""
    return any(node.op_type == "CachedAttention" and any(node.inputs[6:]) for node in stage.graph)


def of_one_item(stage: StageGraph) -> dict[str, StageGraph]:
    """A stage with no phases, for a batch of one. The engine loops over the batch."""
    inputs, outputs = (
        {str(value.name): value for value in side} for side in (stage.graph.inputs, stage.graph.outputs)
    )
    axes: dict[str, int] = {}
    for name, value in (inputs | outputs).items():
        dynamic = [dim for dim in dims_of(value) if isinstance(dim, str)]
        if len(dynamic) > 1 or not all(dim.isidentifier() for dim in dynamic):
            raise QplanError(
                f"{name} has the shape {dims_of(value)}, which cannot be parted into the items of a batch;"
                " cut elsewhere, or give the inputs fixed sizes with --input"
            )
        axes |= dict.fromkeys(dynamic, 1)
    return {"item": _extract(stage, "item", inputs, outputs, axes)}


def _extract(
    stage: StageGraph,
    role: str,
    inputs: Mapping[str, ir.Value],
    outputs: Mapping[str, ir.Value],
    fixed: Mapping[str, int],
) -> StageGraph:
    """A copy of what leads from `inputs` to `outputs`. The axes take the sizes in `fixed`, if it has any."""

    def size(dim: int | str) -> int | str:
        return sizes.at(dim, fixed) if fixed else dim

    def like(value: ir.Value, copy: ir.Value, name: str | None) -> ir.Value:
        copy.name, copy.type, copy.const_value = name, value.type, value.const_value
        copy.shape = None if value.shape is None else ir.Shape([*map(size, dims_of(value))])
        return copy

    copies = {value: like(value, ir.Value(), name) for name, value in inputs.items()}
    given, nodes = list(copies.values()), []
    for node in _needed(stage.graph, inputs, outputs):
        if node.op_type == "Sizes" and fixed:
            numbers = np.array([*map(size, node.attributes.get_strings("dims") or ())], np.int64)
            name = node.outputs[0].name
            copies[node.outputs[0]] = ir.val(name, const_value=ir.Tensor(numbers, name=name))
            continue
        for weight in filter(None, node.inputs):
            if weight not in copies:
                copies[weight] = like(weight, ir.Value(), weight.name)
        operands = [value and copies[value] for value in node.inputs]
        results = [like(value, ir.Value(), f"{role}.{value.name}") for value in node.outputs]
        copies |= zip(node.outputs, results, strict=True)
        nodes.append(ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=results))
        nodes[-1].doc_string = node.doc_string
        nodes[-1].meta.update(node.meta)
    ends = [
        ir.node("Identity", [copies[value]], outputs=[like(value, ir.Value(), name)])
        for name, value in outputs.items()
    ]
    graph = ir.Graph(
        [value for value in given if value.uses() or not fixed],  # an unread one may show an axis's size
        [node.outputs[0] for node in ends],
        nodes=[*nodes, *ends],
        initializers=[copy for copy in copies.values() if copy.const_value is not None],
        opset_imports=dict(stage.graph.opset_imports),
        name=f"{stage.name}.{role}",
    )
    quantised = {copies[weight]: form for weight, form in stage.quantised.items() if weight in copies}
    return dataclasses.replace(stage, name=f"{stage.name}.{role}", graph=graph, quantised=quantised)


def _needed(
    graph: ir.Graph, inputs: Mapping[str, ir.Value], outputs: Mapping[str, ir.Value]
) -> list[ir.Node]:
    given = set(inputs.values())
    wanted, nodes = set(outputs.values()) - given, []
    for node in reversed(graph):
        if wanted.intersection(node.outputs):
            wanted |= set(filter(None, node.inputs)) - given
            nodes.append(node)
    return nodes[::-1]
