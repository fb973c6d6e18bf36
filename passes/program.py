"""The traced model: an fx graph of tensor operators, and the questions that every pass asks of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from qplan.data.inputs import Input, axes_of
from qplan.data.weights import QuantisedWeight, QuantParams
from qplan.passes.lazy import LazyWeight, dense
from qplan.passes.quantised_weight import dequantised
from qplan.passes.sizes import Sizes

Dim: TypeAlias = int | sympy.Expr
ENCODER_INPUT = "source"  # its placeholder, and its key in a case


@dataclass(frozen=True)
class Program:
    """A model's graph, with its weights and the ranges of its inputs' sizes.

    Sizes are not nodes: a dynamic size stands in a node's arguments as a SymInt.
    A constant is any node that depends on weights alone. Passes build new weights out of such nodes, and
    only emitting computes them, so planning reads no weight.
    """

    place: str
    graph: Graph
    tensors: dict[str, torch.Tensor]  # by get_attr target; some may be lazy
    inputs: tuple[Input, ...]
    output_names: tuple[str, ...]
    axis_names: Mapping[sympy.Symbol, str]
    max_context: int = 0  # 0 for a model that does not generate
    quantised: Mapping[Node, QuantisedWeight] = field(default_factory=dict)  # by constant
    activations: Mapping[Node, QuantParams] = field(default_factory=dict)  # the results that are 8 bits
    positions_in_keys: list[str] = field(default_factory=list)  # the modules whose ALiBi rides in their keys
    encoder_input: Input | None = None  # of the phase `encode`, under the name that its user knows
    tower: Program | None = None  # of the phase `vision`; its layers are planned ahead of this one's

    @property
    def autoregressive(self) -> bool:
        """Whether it is `f(ids, positions, rows, ...)`, to be stepped through a cache."""
        return self.max_context > 0

    @property
    def parts(self) -> tuple[Program, ...]:
        """Its tower, if it has one, and itself."""
        return (self.tower, self) if self.tower else (self,)

    @property
    def request_inputs(self) -> tuple[Input, ...]:
        """The arrays that a request gives. Token ids, positions and rows come from the runner."""
        if self.encoder_input:
            return (self.encoder_input,)
        return () if self.autoregressive else self.inputs

    @property
    def outputs(self) -> list[Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    @property
    def typical_sizes(self) -> dict[sympy.Symbol, int]:
        axes = axes_of(self.inputs)
        return {symbol: axes[name].typical for symbol, name in self.axis_names.items()}

    @functools.cached_property
    def sizes(self) -> Sizes:
        """Answers questions about all the sizes that its inputs may have."""
        axes = axes_of(self.inputs)
        return Sizes({symbol: axes[name] for symbol, name in self.axis_names.items()})

    def placeholder(self, name: str) -> Node:
        return self.graph.find_nodes(op="placeholder", target=name)[0]

    def symbol(self, axis: str) -> sympy.Symbol:
        return next(symbol for symbol, name in self.axis_names.items() if name == axis)

    def where(self, node: Node) -> str:
        """The node's place, to begin a message with."""
        return f"{self.place}: {origin(node)}"

    def stored(self, node: Node) -> Any:
        """A constant as a bundle holds it."""
        return dense(self.lazily_stored(node))

    def lazily_stored(self, node: Node) -> Any:
        if (quantised := self.quantised.get(node)) is None:
            return self.lazily(node)
        matrix = dequantised(quantised)
        # A reshaped one is widened whole, where a plain matrix is read a tile at a time.
        return matrix if quantised.shape == shape(node) else matrix.reshape(shape(node))

    def evaluate(self, node: Node, given: Mapping[Node, torch.Tensor] | None = None) -> Any:
        """Computes a constant, or a node whose inputs are `given`."""
        return dense(self.lazily(node, given))

    def lazily(self, node: Node, given: Mapping[Node, torch.Tensor] | None = None) -> Any:
        """As `evaluate`, but what only rearranges lazy weights is a lazy weight itself."""
        values: dict[Node, Any] = dict(given or {})
        sizes = {
            dim: size
            for source, tensor in values.items()
            for dim, size in zip(shape(source), tensor.shape, strict=False)
            if isinstance(dim, sympy.Symbol)
        }

        def fill(item: Any) -> Any:
            if isinstance(item, Node):
                return values[item]
            return size_at(expression(item), sizes) if isinstance(item, torch.SymInt) else item

        with torch.no_grad():
            for step in ancestors([node], stop=values.__contains__):
                if step.op == "get_attr":
                    values[step] = self.tensors[str(step.target)]
                else:
                    args, kwargs = map_aggregate(step.args, fill), map_aggregate(step.kwargs, fill)
                    values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes and all that they are made from, in graph order, short of those that `stop` names."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def descendants(source: Node) -> set[Node]:
    """The node and all that is made from it."""
    found = {source}
    for node in source.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def expression(size: Any) -> Dim:
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def size_at(dim: Dim, sizes: Mapping[sympy.Symbol, int]) -> int:
    return dim if isinstance(dim, int) else int(dim.xreplace(sizes))


def value(node: Node) -> Any:
    """The fake tensor, or the tuple of them, that stands for the node's result."""
    return node.meta["val"]


def shape(node: Node) -> tuple[Dim, ...]:
    return tuple(expression(size) for size in value(node).shape)


def byte_size(node: Node) -> Dim:
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    return sum(
        math.prod(map(expression, part.shape)) * part.element_size() for part in results if part is not None
    )


def identity(tensor: torch.Tensor) -> object:
    """Equal for tied weights."""
    if isinstance(tensor, LazyWeight):
        return tensor.open
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def scope(node: Node) -> str:
    """The path of the module that made the node."""
    return node.meta.get("scope", "")


def origin(node: Node) -> str:
    return f"{node.target} in {scope(node) or 'the top module'}"


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and node.op != "output" and node.meta["constant"]


def is_call(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def operator_name(node: Node) -> str:
    """Without its overload, such as `add`. Empty for a node that calls nothing."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def size_arguments(node: Node) -> list[sympy.Expr]:
    """The dynamic sizes among the node's arguments."""
    items: list[Any] = []
    map_aggregate((node.args, node.kwargs), items.append)
    return [expr for expr in map(expression, items) if isinstance(expr, sympy.Basic)]


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, in its schema's order, with defaults filled in."""
    named = {}
    for index, parameter in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        given = (
            node.args[index]
            if index < len(node.args)
            else node.kwargs.get(parameter.name, parameter.default_value)
        )
        named[parameter.name] = given
    return named


def add_call(
    graph: Graph, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any, path: str
) -> Node:
    node = graph.call_function(target)
    node.args, node.kwargs = args, dict(kwargs)  # set afterwards: fx warns of a SymInt given to it directly
    return annotate(node, result, path)


def annotate(node: Node, result: Any, path: str) -> Node:
    """Gives a new node what `value`, `scope` and `is_constant` read."""
    derived = node.op == "call_function" and not size_arguments(node)
    constant = node.op == "get_attr" or (derived and all(map(is_constant, node.all_input_nodes)))
    node.meta = {"val": result, "scope": path, "constant": constant}
    return node
