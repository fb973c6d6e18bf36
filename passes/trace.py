"""Traces a model with torch.export into a functional graph of tensor operators."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node, config
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from qplan.data.inputs import Axis, Input, axes_of
from qplan.errors import QplanError
from qplan.passes import canonical, lower, ops
from qplan.passes.dynamic.conditions import sizes_of
from qplan.passes.dynamic.export import Exporter
from qplan.passes.dynamic.paths import Paths
from qplan.passes.lazy import hollowed
from qplan.passes.padding import zeroed_padding
from qplan.passes.program import Program, add_call, annotate, expression, identity, shape
from qplan.passes.refusals import NO_CACHE, explained
from qplan.passes.tasks import Task

_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_UNDERSTOOD = {*canonical.REWRITTEN, *lower.RULES, ops.traced_linear, operator.getitem}
_SPACED = (ops.aten.linspace.default, ops.aten.logspace.default)


def trace(task: Task, max_context: int = 0) -> Program:
    """The task's model as a graph that holds at every size of its inputs.

    Refuses what a graph cannot hold: control flow or shapes that depend on data, and mutable state.
    """
    with task.traceable(max_context) as subject:
        module, inputs, prefixes = subject.module, subject.inputs, (subject.wrapper_prefix, task.scope_prefix)

        def convert(exported: ExportedProgram) -> Program:
            _refuse_mutation(exported, task)
            graph, tensors = _copy_graph(exported, inputs, prefixes, task.place)
            return Program(
                task.place,
                graph,
                {name: restored(tensor) for name, tensor in tensors.items()},
                inputs,
                subject.output_names or _output_names(exported),
                _axis_names(graph, inputs),
                subject.max_context,
                encoder_input=subject.encoder_input,
            )

        with (
            explained(task.place, module, lambda path: _shortened(path, prefixes), task.generates) as watch,
            _without_stack_traces(),
            zeroed_padding(module),
            hollowed(module)
            if isinstance(module, torch.nn.Module)
            else contextlib.nullcontext(lambda tensor: tensor) as restored,
        ):
            if isinstance(module, ExportedProgram):
                return convert(_functional(module))
            axes = axes_of(inputs)
            if (
                task.generates
            ):  # its cached step is the graph of a long sequence; verification tries one token
                axes = {name: replace(x, low=max(x.low, 2), high=max(x.high, 3)) for name, x in axes.items()}
            sizes = sizes_of(axes)
            exporter = Exporter(module, inputs, sizes, watch, _functional)
            paths = Paths(
                task.place, inputs, sizes, task.generates, exporter, watch, convert, canonical.canonicalise
            )
            return paths.general()


def _axis_names(graph: Graph, inputs: tuple[Input, ...]) -> dict[sympy.Symbol, str]:
    return {
        dim: axis.name
        for spec, node in zip(inputs, graph.find_nodes(op="placeholder"), strict=True)
        for axis, dim in zip(spec.shape, shape(node), strict=True)
        if isinstance(axis, Axis) and isinstance(dim, sympy.Symbol)
    }


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """No pass reads a node's, and they take a tenth of the tracing."""
    before, config.do_not_emit_stack_traces = config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        config.do_not_emit_stack_traces = before


def _functional(exported: ExportedProgram) -> ExportedProgram:
    """Removes in-place operators, and expands unknown operators into known ones.

    It retraces, which takes twice as long as tracing did, so a graph that needs neither is left alone.
    """
    calls = [node for node in exported.graph.nodes if node.op == "call_function"]
    if all(node.target in _UNDERSTOOD or isinstance(node.meta.get("val"), _SIZES) for node in calls):
        return exported
    table = torch.export.default_decompositions()
    kept = _UNDERSTOOD | lower.KEPT_WHOLE
    rules = {op: rule for op, rule in table.items() if op not in kept}
    return exported.run_decompositions(rules | {op: _unless_constant(rules[op]) for op in _SPACED})


def _unless_constant(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a call on plain numbers to PyTorch's kernel, which rounds otherwise than its decomposition."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        dynamic = any(isinstance(each, torch.SymInt | torch.SymFloat) for each in args)
        return rule(*args, **kwargs) if dynamic else NotImplemented

    return decompose


def _refuse_mutation(exported: ExportedProgram, task: Task) -> None:
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        raise QplanError(
            f"{task.place}: forward calls {node.args[1]} for its side effect, which a bundle cannot have;"
            " compile the part before it, and do that step in your own code"
        )
    signature = exported.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    if changed:
        cure = "export it in eval mode, or pass that state in as an input and return its new value"
        raise QplanError(
            f"{task.place}: forward changes {changed[0]}, and a bundle keeps no such state between calls;"
            f" {NO_CACHE if task.generates else cure}"
        )


def _copy_graph(
    exported: ExportedProgram, inputs: tuple[Input, ...], prefixes: tuple[str, ...], place: str
) -> tuple[Graph, dict[str, torch.Tensor]]:
    """Makes weights attributes, one for each distinct tensor, and moves sizes into their users' arguments."""
    graph, tensors = Graph(), {}
    stored = {**exported.state_dict, **exported.constants}
    specs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
    copies: dict[Node, Any] = {}
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(
        inputs, [node for node in placeholders if not specs[node.name].target], strict=True
    ):
        copies[node] = annotate(graph.placeholder(spec.name), node.meta["val"], "")
    by_identity: dict[object, Node] = {}
    for node in exported.graph.nodes:
        result = node.meta.get("val")
        if node.op == "placeholder" and node not in copies:
            name = str(specs[node.name].target)
            tensor: Any = stored[name]
            if (key := identity(tensor)) not in by_identity:
                tensors[name] = tensor.detach()
                by_identity[key] = annotate(graph.create_node("get_attr", name), result, "")
            copies[node] = by_identity[key]
        elif node.op == "get_attr" or _depends_on_data(result):
            raise QplanError(
                f"{place}: {node.target} in {_scope(node, prefixes) or 'the top module'} makes the graph"
                " or a shape"
                " depend on the data; compile the part before it, and do that step in your own code"
            )
        elif isinstance(result, _SIZES):
            copies[node] = result if isinstance(expression(result), sympy.Basic) else expression(result)
        elif node.op == "call_function" and result is not None:  # the rest are assertions
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            target = ops.aten.linear.default if node.target is ops.traced_linear else node.target
            copies[node] = add_call(graph, target, args, kwargs, result, _scope(node, prefixes))
    returned = zip(exported.graph.output_node().args[0], exported.graph_signature.output_specs, strict=True)
    outputs = [copies.get(node, node) for node, spec in returned if not spec.target and node is not None]
    if not outputs or not all(isinstance(output, Node) for output in outputs):
        raise QplanError(f"{place}: forward must return tensors, alone or in tuples, lists and dicts")
    graph.output(tuple(outputs))
    return graph, tensors


def _depends_on_data(result: Any) -> bool:
    return (
        bool(torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(result))
        if result is not None
        else False
    )


def _scope(node: Node, prefixes: tuple[str, ...]) -> str:
    stack: dict[str, tuple[str, str]] = node.meta.get("nn_module_stack") or {}
    return _shortened(next(reversed(stack.values()))[0] if stack else "", prefixes)


def _shortened(path: str, prefixes: tuple[str, ...]) -> str:
    path += "."
    for prefix in prefixes:
        path = path.removeprefix(prefix)
    return path.rstrip(".")


def _output_names(exported: ExportedProgram) -> tuple[str, ...]:
    """Keys where the model returns a dict, positions otherwise."""
    returned = [spec for spec in exported.graph_signature.output_specs if not spec.target]
    values = [None if getattr(spec.arg, "value", 0) is None else spec for spec in returned]
    tree = pytree.tree_unflatten(values, exported.call_spec.out_spec)
    names: list[str] = []
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        if leaf is not None:
            name = "_".join(re.findall(r"\w+", pytree.keystr(path), re.ASCII))
            name = name if name[:1].isalpha() else f"output_{name}".rstrip("_")
            names.append(f"{name}_{len(names)}" if name in names else name)
    return tuple(names)
