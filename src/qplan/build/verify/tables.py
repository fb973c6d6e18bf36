"""Finds the sizes at which an engine rounds an index otherwise than PyTorch, as in a resize.

A large model cannot be run at every size, but the tables that it computes from sizes alone can. A difference
there may be harmless, as it is between two equal weights, so the whole model is then verified at that size.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from qplan.build.emit.stage import write_stage
from qplan.data.inputs import Input
from qplan.data.plan import PlannedStage
from qplan.data.target import Device, Workload
from qplan.errors import EngineError
from qplan.passes.interpret import call
from qplan.passes.layers import find_layers
from qplan.passes.ops import aten
from qplan.passes.program import (
    Program,
    add_call,
    ancestors,
    annotate,
    descendants,
    expression,
    is_call,
    is_constant,
    scope,
    shape,
    size_arguments,
    value,
)
from qplan.passes.sizes import values_of
from qplan.runtime.engines import open_engine
from qplan.runtime.errors import BundleError
from qplan.system.scratch import scratch_folder

_ROUNDINGS = (aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)
_MOST_SIZES, _MOST_SUSPECTS = 4096, 12


def suspect_sizes(program: Program, devices: Sequence[Device], workload: Workload) -> list[dict[str, int]]:
    """For each table that some device gets wrong, the size of its axes at which most of it is."""
    if program.autoregressive or not (roundings := _roundings(program)):
        return []
    tables = _extracted(program, roundings)
    found: dict[object, dict[str, int]] = {}
    engines = {(each.backend, each.runs_on): each for each in devices if not each.static_shapes}
    for device in engines.values():
        worst: dict[Node, tuple[int, dict[str, int]]] = {}
        for node, wrong, sizes in _differences(tables, device, workload):
            if wrong > worst.get(node, (0,))[0]:
                named = _symbols([node])
                worst[node] = wrong, {program.axis_names[s]: size for s, size in sizes.items() if s in named}
        found |= {tuple(worst[node][1].items()): worst[node][1] for node in sorted(worst)}
    return list(found.values())[:_MOST_SUSPECTS]


def _roundings(program: Program) -> list[Node]:
    """The vectors that are made from sizes alone, and whose floats become whole numbers."""
    varying = set().union(*map(descendants, program.graph.find_nodes(op="placeholder")))

    def rounds(node: Any) -> bool:
        if is_call(node, aten._to_copy.default):
            return value(node.args[0]).is_floating_point() and not value(node).is_floating_point()
        return is_call(node, *_ROUNDINGS)

    nodes = (node for node in program.graph.nodes if node not in varying and rounds(node))
    return [node for node in nodes if not is_constant(node) and sum(size != 1 for size in shape(node)) <= 1]


def _symbols(nodes: Sequence[Node]) -> set[sympy.Symbol]:
    return {
        symbol for node in ancestors(nodes) for size in size_arguments(node) for symbol in size.free_symbols
    }


def _extracted(program: Program, roundings: Sequence[Node]) -> Program:
    """A program that returns them. For each axis it takes a vector, which only shows that size."""
    graph, needed = Graph(), _symbols(roundings)
    inputs: list[Input] = []
    for placeholder in program.graph.find_nodes(op="placeholder"):
        for size in value(placeholder).shape:
            if (symbol := expression(size)) in needed:
                needed.remove(symbol)
                inputs.append(Input(f"axis{len(inputs)}", "float32", (program.sizes.axes[symbol],)))
                vector = value(placeholder).new_empty([size], dtype=torch.float32)
                annotate(graph.placeholder(inputs[-1].name), vector, "")
    copies: dict[Node, Node] = {}
    for node in ancestors(roundings):
        if node.op == "get_attr":
            copies[node] = annotate(graph.create_node("get_attr", node.target), value(node), "")
        else:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add_call(graph, node.target, args, kwargs, value(node), scope(node))
    graph.output(tuple(copies[node] for node in roundings))
    names = tuple(f"table{index}" for index in range(len(roundings)))
    axes = {symbol: program.axis_names[symbol] for symbol in _symbols(roundings)}
    return Program(program.place, graph, program.tensors, tuple(inputs), names, axes)


def _differences(
    tables: Program, device: Device, workload: Workload
) -> Iterator[tuple[Node, int, dict[sympy.Symbol, int]]]:
    """Each table at each size, with the number of its entries that differ."""
    layers = find_layers(tables)
    with scratch_folder(Path(tempfile.gettempdir()), "qplan-tables-") as folder:
        stage = write_stage(
            tables, layers, PlannedStage(device.name, 0, 1), device, workload, folder
        ).runnable
        try:
            engine = open_engine(stage, folder, 1, 0)
            for sizes, expected in _expected(tables):
                named = {tables.axis_names[symbol]: size for symbol, size in sizes.items()}
                found = engine.step(
                    {f"in.{x.name}": np.zeros(x.shape_at(named), x.dtype) for x in tables.inputs}
                )
                for name, node in zip(tables.output_names, tables.outputs, strict=True):
                    ours, theirs = found[f"out.{name}"], expected[node].numpy()
                    yield node, int((ours != theirs).sum()) if ours.shape == theirs.shape else 1, sizes
        except BundleError as error:
            message = (
                f"{device.place}: it fails on the model's tables of indices: {error}; try another back end"
            )
            raise EngineError(message, device.name, device.backend) from error


def _expected(tables: Program) -> Iterator[tuple[dict[sympy.Symbol, int], dict[Node, Any]]]:
    """PyTorch's values, as all the axes pass through their sizes. Sizes that give equal tables count once."""
    nodes = ancestors(tables.outputs)
    sizes = {size for node in nodes for size in size_arguments(node)}
    lines = tables.sizes.lines(sizes, _MOST_SIZES)
    count = max(map(len, lines.values()))
    points = {symbol: np.resize(line, count) for symbol, line in lines.items()}
    numbers = {size: np.broadcast_to(values_of(size, points), count).tolist() for size in sizes}
    constants = {node: tables.evaluate(node) for node in nodes if is_constant(node)}

    def fill(values: dict[Node, Any], index: int, item: Any) -> Any:
        if isinstance(item, Node):
            return values[item]
        size = expression(item)
        return numbers[size][index] if isinstance(size, sympy.Basic) else size

    for index in range(count):
        values = dict(constants)
        for node in (node for node in nodes if node not in constants):
            filled: Any = map_aggregate((node.args, node.kwargs), functools.partial(fill, values, index))
            values[node] = call(node, list(filled[0]), dict(filled[1]))
        yield {symbol: int(column[index]) for symbol, column in points.items()}, values
