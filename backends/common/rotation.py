"""Spells out the rotation of a matmul's input, for the engines that have no kernel for rotated weights."""

import dataclasses

import onnx_ir as ir

from qplan.backends.common import quantised_weights
from qplan.backends.common.expansion import Expansion
from qplan.backends.common.typed import Typed
from qplan.data import rotation
from qplan.data.stage import DOMAIN, EXPERTS, StageGraph, dims_of


def spell_out(stage: StageGraph) -> StageGraph:
    """Afterwards each weight is an ordinary one, that of the rotated input. Uneven levels become int8."""
    even = {
        w: dataclasses.replace(form, precision="int8") if form.format.levels else form
        for w, form in stage.quantised.items()
    }
    plain = {w: dataclasses.replace(form, rotated=False) for w, form in even.items() if form.rotated}
    e, rotated = Expansion(stage, {}), {}
    for weight, form in plain.items():
        weight.const_value = quantised_weights.lazily(form.widen, ir.DataType.FLOAT, [*form.shape])
        weight.const_value.name = weight.name
    for node in [x for x in stage.graph if x.op_type in ("Linear", *EXPERTS) and x.inputs[1] in plain]:
        x = node.inputs[0]
        assert x is not None
        if x not in rotated:
            e.anchor = node
            rotated[x] = _rotated(e, x)
        node.replace_input_with(0, rotated[x])
    for node in [node for node in stage.graph if node.op_type == "Gather" and node.inputs[0] in plain]:
        e.anchor, old = node, node.outputs[0]
        rows = e.op("Gather", *node.inputs, axis=0)
        rows.name, rows.type, rows.shape = f"{old.name}.rows", old.type, old.shape
        old.replace_all_uses_with(_rotated(e, rows, back=True))
        stage.graph.remove(node, safe=True)
    return dataclasses.replace(stage, quantised=even | plain)


def _rotated(e: Expansion, x: ir.Value, back: bool = False) -> ir.Value:
    (*outer, width), t = dims_of(x), Typed(e, f"{x.name}.rotated")
    blocks = [*outer, int(width) // rotation.BLOCK, rotation.BLOCK]
    name, turn = ("rotation.back", rotation.matrix()) if back else ("rotation", rotation.matrix().T)
    matrix = e.initializer(name, ir.Tensor(turn.copy()))
    return t.reshape(t.op(f"{DOMAIN}.Linear", blocks, t.reshape(x, blocks), matrix), dims_of(x))
