"""Rules for a group's exchanges. They stay calls in Relax, which the executor makes between two kernels."""

from itertools import takewhile
from typing import Any

from tvm import relax

from qplan.backends.tvm.executor.sequence import ALL_REDUCE, COLLECT
from qplan.backends.tvm.function import Function


def _exchange(f: Function, node: Any, name: str, *arguments: Any) -> Any:
    """It also takes the previous one's result, so that TVM neither drops an exchange nor reorders two."""
    earlier = takewhile(lambda each: each is not node, f.stage.graph)
    previous = [each.outputs[0] for each in earlier if each.op_type in RULES][-1:]
    given = [f.get(node.inputs[0]), *arguments, *map(f.get, previous)]
    return f.emit(relax.call_dps_packed(name, given, f.type_of(node.outputs[0])))


def _collect(f: Function, node: Any) -> Any:
    return _exchange(f, node, COLLECT, relax.ShapeExpr([*node.attributes.get_ints("widths")]))


RULES = {"AllReduce": lambda f, node: _exchange(f, node, ALL_REDUCE), "Collect": _collect}
