"""Lowers a run of layers to a stage graph (see qplan.data.stage).

Common operators have a rule here, which keeps every symbolic shape and takes microseconds. The rest go
through torch.onnx, one at a time.
"""

import onnx_ir as ir
from torch.fx import Node

from qplan.data.precisions import EffectivePrecisions
from qplan.data.stage import DOMAIN, OPSET, StageGraph
from qplan.passes.checks import checked
from qplan.passes.layers import LayerNodes, recomputed
from qplan.passes.lower import (
    collectives,
    conv_state,
    exporter,
    indexing,
    network,
    pointwise,
    recurrent,
    recurrent_state,
)
from qplan.passes.lower.builder import Builder, Rule
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_constant, origin, shape, size_arguments
from qplan.passes.states import cross_state


def _checked(b: Builder, node: Node) -> ir.Value:
    x, faults, message = node.args
    b.check(b.get(faults), str(message))
    return b.op("Identity", b.get(x))


RULES: dict[object, Rule] = {
    checked: _checked,
    **pointwise.RULES,
    **indexing.RULES,
    **network.RULES,
    **recurrent.RULES,
    **conv_state.RULES,
    **recurrent_state.RULES,
    **collectives.RULES,
}
# ONNX has these whole, and their expansions are slower or need a static length.
KEPT_WHOLE = {aten.prelu.default, aten.softplus.default}
_FP32 = EffectivePrecisions("fp32", "fp32")


def lower_stage(
    program: Program,
    layers: tuple[LayerNodes, ...],
    start: int,
    stop: int,
    name: str,
    precisions: EffectivePrecisions = _FP32,
    reads: tuple[Node, ...] = (),
) -> StageGraph:
    """Tensors keep their fx names across a cut. The last stage's outputs take the model's output names.

    `reads` are among its inputs, whether it needs them or not.
    """
    own = [node for layer in layers[start:stop] for node in layer.nodes]
    last = stop == len(layers)
    results = (
        list(layers[stop - 1].live_after)
        if last
        else [n for n in layers[stop - 1].live_after if n in set(own)]
    )
    operands = [operand for node in own for operand in node.all_input_nodes]
    nodes = sorted([*own, *recomputed([*operands, *results], layers)])

    inputs = _stage_inputs(program, nodes, [*results, *reads])
    builder = Builder(program, inputs, precisions)
    for node in nodes:
        rule, first = RULES.get(node.target), len(builder.nodes)
        lowered = rule(builder, node) if rule else None
        builder.bind(node, exporter.export_node(builder, node) if lowered is None else lowered)
        for made in builder.nodes[first:]:
            made.meta["origin"] = origin(node)  # for a back end's refusal

    names = (
        [f"out.{name}" for name in program.output_names] if last else [f"cut.{node.name}" for node in results]
    )
    outputs = [builder.output(node, name) for node, name in zip(results, names, strict=True)]
    graph = ir.Graph(
        builder.inputs,
        [*outputs, *builder.checks, *builder.state_outputs],
        nodes=builder.nodes,
        initializers=builder.initializers,
        opset_imports={"": OPSET, DOMAIN: 1},
        name=name,
    )
    context = 0 if layers[start].encodes else program.max_context
    remembered = [cross_state(program, node) for node in inputs if context and not _grows(program, node)]
    return StageGraph(
        name,
        graph,
        tuple(builder.caches),
        context,
        builder.quantised,
        precisions.cache,
        precisions.arithmetic,
        states=(*builder.kv_states, *builder.conv_states, *builder.recurrent_states, *remembered),
        checks={str(count.name): message for count, message in builder.checks.items()},
        exact=precisions.exact,
    )


def _grows(program: Program, node: Node) -> bool:
    """Whether a decoder's input comes with each pass. The others are an encoder's."""
    if not program.encoder_input:
        return True
    return program.symbol("tokens") in shape(node) or program.symbol("rows") in shape(node)


def _stage_inputs(program: Program, nodes: list[Node], results: list[Node]) -> list[Node]:
    """What the nodes read from outside, and a model input for each axis whose size none of those shows."""
    inside = set(nodes)
    read = [*(operand for node in nodes for operand in node.all_input_nodes), *results]
    inputs = sorted({node for node in read if node not in inside and not is_constant(node)})
    sizes = [dim for node in inputs for dim in shape(node)] + [
        dim for node in nodes for dim in size_arguments(node)
    ]
    needed = {symbol for dim in sizes if not isinstance(dim, int) for symbol in dim.free_symbols}
    for node in program.graph.find_nodes(op="placeholder"):
        shown = {dim for given in inputs for dim in shape(given)}
        if (needed - shown) & set(shape(node)):
            inputs.append(node)
    return inputs
