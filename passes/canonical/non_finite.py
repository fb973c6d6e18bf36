"""Keeps NaN and infinities from the kernels that could turn them into plausible numbers.

Engines fuse activations into matmuls and convolutions, and round their inputs, with no care for such values.
All that comes before the first of those is exact. So the values are followed from the inputs to there. If one
is sure to arrive, the runner refuses it in that input. If the model may have dealt with it on the way, or may
have made one itself anywhere, as a logarithm does, the graph checks what does arrive.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from torch.fx import Node

from qplan.passes.canonical.expansions.hazards import (
    ATTENTIONS,
    HEAVY,
    MATMULS,
    holds_floats,
    is_kept_from_zero,
)
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import (
    Program,
    arguments,
    descendants,
    is_call,
    is_constant,
    operator_name,
    origin,
    value,
)

Special = Literal["nan", "inf", "-inf"]
_ALL: frozenset[Special] = frozenset(("nan", "inf", "-inf"))
_NAN: frozenset[Special] = frozenset(("nan",))
_NO_MASK = _ALL - {"-inf"}

_MAX_POOLS = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
_CLAMPS = (aten.relu.default, aten.clamp.default, aten.hardtanh.default)

# The rest are by name, whatever the overload. Any other keeps a NaN, and may make an infinity finite.
_KEEP = {
    *("reshape", "permute", "expand", "slice", "cat", "repeat", "flip", "roll", "unfold", "constant_pad_nd"),
    *("_to_copy", "index", "index_select", "gather", "add", "sum", "mean"),
}
_SCALE = {"mul", "div"}
_NEVER_FINITE = {
    *(*_SCALE, "instance_norm"),
    *("add", "sub", "rsub", "neg", "abs", "layer_norm", "rms_norm", "linear", "convolution", "matmul", "bmm"),
}
_AVERAGES = ("avg_pool", "upsample")  # parts of names
_SOFTMAX = {"softmax", "_softmax", "log_softmax", "_log_softmax"}
_REPLACE = {
    *("where", "masked_fill", "nan_to_num", "nansum", "nanmean", "nanmedian", "fmax", "fmin", "getitem"),
    *("scatter", "scatter_reduce", "index_put", "masked_scatter", "slice_scatter", "select_scatter"),
    *("sign", "heaviside", "tril", "triu"),
}
_PARTIAL = {
    *("log", "log1p", "log2", "log10", "logit", "xlogy", "sqrt", "rsqrt", "reciprocal"),
    *(
        "exp",
        "exp2",
        "expm1",
        "asin",
        "acos",
        "acosh",
        "atanh",
        "sinh",
        "cosh",
        "erfinv",
        "lgamma",
        "digamma",
    ),
}
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}


class _Flow(NamedTuple):
    """What a special value may have become in a tensor."""

    values: frozenset[Special]
    sure: bool  # that it is one of those, and not finite


_Flows = Mapping[Node, Iterable[_Flow]]


def refused_values(program: Program) -> dict[str, list[Special]]:
    """By input, what the runner refuses in it."""
    refused = {}
    for node in program.graph.find_nodes(op="placeholder"):
        # Rounding a matmul's input to integers loses a NaN.
        if values := node.meta.get("refuses_if_quantised" if program.quantised else "refuses"):
            refused[program.encoder_input.name if program.encoder_input else str(node.target)] = values
    return refused


def note_nan_tests(program: Program) -> None:
    """Marks each input behind whose matmuls the model looks for NaN. Later rewrites add their own tests."""
    for source in _float_inputs(program):
        reached, behind = descendants(source), set[Node]()
        for node in program.graph.nodes:
            if (node in reached and is_call(node, *HEAVY)) or not behind.isdisjoint(node.all_input_nodes):
                behind.add(node)
        source.meta["tested"] = any(map(_is_test, behind))


def check_non_finite(program: Program) -> None:
    sources = _float_inputs(program)
    tested = {node for source in sources if source.meta.get("tested") for node in descendants(source)}
    starts = {node: [_Flow(_ALL, False)] for node in _partial_functions(program, sources)}
    for source in sources:
        source.meta["refuses"] = _sure_to_arrive(program, source, tested)
        source.meta["refuses_if_quantised"] = _sure_to_arrive(program, source, set())
        starts[source] = [_Flow(frozenset((each,)), True) for each in _ALL.difference(source.meta["refuses"])]
    made: dict[tuple[Node, frozenset[Special]], Node] = {}
    for node, operand, flows in list(_follow(program, starts, tested)):
        new, arriving = Rewrite(program, node), frozenset().union(*(flow.values for flow in flows))
        if arriving & (refused := _refuses(node, operand, tested)):
            if (operand, refused) not in made:
                made[operand, refused] = _checked(new, node, operand, refused)
            node.replace_input_with(operand, made[operand, refused])
    for node in calls(program, *_CLAMPS):
        if node in tested and value(node).is_floating_point():
            new, x = Rewrite(program, node), node.args[0]
            clamped = new.call(node.target, *node.args, **node.kwargs)
            new.replace(aten.where.self, new.call(aten.ne.Tensor, x, x), x, clamped)


def _sure_to_arrive(program: Program, source: Node, tested: set[Node]) -> list[Special]:
    return [
        special
        for special in sorted(_ALL, reverse=True)
        if any(
            flow.sure and flow.values <= _refuses(node, operand, tested)
            for node, operand, flows in _follow(
                program, {source: [_Flow(frozenset((special,)), True)]}, tested
            )
            for flow in flows
        )
    ]


def _follow(program: Program, starts: _Flows, tested: set[Node]) -> Iterator[tuple[Node, Node, set[_Flow]]]:
    """Each operator that special values reach, with the operand that holds them."""
    carried = {node: set(flows) for node, flows in starts.items()}
    for node in program.graph.nodes:
        for operand in node.all_input_nodes if node.op == "call_function" else ():
            if flows := carried.get(operand):
                yield node, operand, flows
                if not _refuses(node, operand, tested) and holds_floats(node):
                    carried.setdefault(node, set()).update(*(_through(node, operand, flow) for flow in flows))


def _refuses(node: Node, operand: Node, tested: set[Node]) -> frozenset[Special]:
    if is_call(node, *ATTENTIONS) and operand not in node.args[:3]:
        return _NO_MASK
    if node in tested and is_call(node, *MATMULS, *_MAX_POOLS):
        return frozenset() if is_call(node, *MATMULS) else _ALL
    return _ALL if is_call(node, *HEAVY) else frozenset()


def _through(node: Node, operand: Node, flow: _Flow) -> list[_Flow]:
    name, other = operator_name(node), node.args[-1]
    if name in _REPLACE:
        return [flow._replace(sure=False)]
    if flow.values == _NAN or (name in _KEEP and not node.kwargs.get("alpha")):
        return [flow]
    if name in _SOFTMAX and flow.values == {"-inf"}:  # a mask
        return [flow] if "log" in name else []
    if name in _SOFTMAX:
        return [_Flow(_NAN, flow.sure and "-inf" not in flow.values)]
    if is_call(node, aten.clamp.default) and len(flow.values) == 1:
        bound = arguments(node)["min" if "-inf" in flow.values else "max"]
        return [flow] if bound is None or bound in (math.inf, -math.inf) else []
    if name in _SCALE and isinstance(other, int | float) and 0 < other < math.inf:
        return [flow]
    stays = name in _NEVER_FINITE or any(part in name for part in _AVERAGES)
    return [_Flow(_ALL, flow.sure and stays and not (name == "div" and operand is other))]


def _checked(new: Rewrite, user: Node, x: Node, refused: frozenset[Special]) -> Node:
    sizes = new.call(aten.abs.default, x) if "-inf" in refused else x
    faults = new.call(aten.logical_not.default, new.call(aten.lt.Scalar, sizes, math.inf))
    message = (
        f"with this input, NaN or infinity reaches {origin(user)}, where an engine could hide it;"
        " correct the input, or have the model replace such values first"
    )
    return new.failing_where(x, faults, message)


def _partial_functions(program: Program, sources: list[Node]) -> Iterator[Node]:
    """The operators that have no finite result for some finite inputs.

    In a decoder only those ahead of every matmul count: its residual stream takes a later NaN to the logits.
    """
    fed, behind = (
        set(sources if program.autoregressive else program.graph.find_nodes(op="placeholder")),
        set[Node](),
    )
    for node in program.graph.nodes:
        if is_call(node, *HEAVY) or not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
        if node.op == "call_function" and not fed.isdisjoint(node.all_input_nodes):
            fed.add(node)
            name, last = operator_name(node), node.args[-1]
            if node in behind and (program.autoregressive or is_kept_from_zero(node)):
                continue
            divides = name in _DIVISIONS and isinstance(last, Node) and not is_constant(last)
            power = name == "pow" and last not in (1, 2, 3, 4)
            if (name in _PARTIAL or divides or power) and holds_floats(node):
                yield node


def _is_test(node: Node) -> bool:
    name = operator_name(node)
    return name in ("isnan", "isfinite", "nan_to_num") or (
        name in ("eq", "ne") and node.args[0] is node.args[1]
    )


def _float_inputs(program: Program) -> list[Node]:
    return [node for node in program.graph.find_nodes(op="placeholder") if value(node).is_floating_point()]
