"""The rules for the exchanges of a tensor-parallel group. `qplan.data.stage` describes them."""

from qplan.passes.collectives import all_reduce, collect
from qplan.passes.lower.builder import Rule

RULES: dict[object, Rule] = {
    all_reduce: lambda b, node: b.op("qplan.AllReduce", b.get(node.args[0])),
    collect: lambda b, node: b.op("qplan.Collect", b.get(node.args[0]), widths=[*node.args[1]]),  # type: ignore[misc]
}
