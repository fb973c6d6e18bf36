"""Keeps a canonical program as JSON. The model's own weights are named in it, and not stored again."""

import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from pydantic import TypeAdapter
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy import functions

from qplan.build.cache import digests, user_code
from qplan.build.cache.job import CompileJob
from qplan.build.cache.store import CacheMiss
from qplan.build.cache.tensors import bytes_of
from qplan.data.inputs import Input
from qplan.passes.model import Model
from qplan.passes.program import Program, identity, shape, value
from qplan.passes.text import program_text

_INPUTS = TypeAdapter(tuple[tuple[Input, ...], Input | None])
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_SYMBOLIC = {"SymInt": int, "SymFloat": float, "SymBool": bool}


def reusing(job: CompileJob, model: Model, context: int, trace: Callable[[], Program]) -> Program:
    if (key := job.trace_key(model.place, model.inputs, context)) is None:
        return trace()
    if (entry := job.store.get("trace", key)) and user_code.are_unchanged(entry.record["reads"]):
        with contextlib.suppress(CacheMiss):
            program = decode(entry.record["program"], job.store.read(entry), model)
            job.reused.append("trace")
            return program
    program = trace()
    if job.is_as_keyed:
        with contextlib.suppress(CacheMiss):
            data, files = encode(program, model)
            job.store.put("trace", key, {"program": data, "reads": job.reads}, files)
    return program


def encode(program: Program, model: Model) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """Also returns the constants that tracing made. Raises `CacheMiss` for an argument of an unknown kind."""
    own = {identity(tensor): name for name, tensor in _state(model).items()}
    read = {str(node.target) for node in program.graph.nodes if node.op == "get_attr"}
    tensors = {name: tensor for name, tensor in program.tensors.items() if name in read}
    made = [name for name, tensor in tensors.items() if identity(tensor) not in own]
    hints = {
        dim: size.node.hint
        for node in program.graph.find_nodes(op="placeholder")
        for dim, size in zip(shape(node), value(node).shape, strict=True)
        if dim in program.axis_names
    }
    data = {
        "inputs": _INPUTS.dump_python((program.inputs, program.encoder_input), mode="json"),
        "outputs": program.output_names,
        "context": program.max_context,
        "positions_in_keys": program.positions_in_keys,
        "axes": [(str(symbol), name, int(hints[symbol])) for symbol, name in program.axis_names.items()],
        "own": {name: own[identity(tensor)] for name, tensor in tensors.items() if name not in made},
        "made": [(name, _encoded(tensors[name].dtype), tensors[name].shape) for name in made],
        "nodes": [_encoded_node(node) for node in program.graph.nodes],
        "text": digests.of_values(program_text(program)),
    }
    return data, {str(index): bytes_of(tensors[name]) for index, name in enumerate(made)}


def decode(data: Mapping[str, Any], files: Mapping[str, bytearray], model: Model) -> Program:
    """Raises `CacheMiss` unless the result prints as the original did."""
    reader, state = _Reader(data["axes"]), _state(model)
    try:
        tensors = {name: state[own].detach() for name, own in data["own"].items()}
        for index, (name, dtype, sizes) in enumerate(data["made"]):
            content, tensor = files[str(index)], torch.empty(sizes, dtype=reader.item(dtype))
            bytes_of(tensor)[:] = content
            tensors[name] = tensor
        graph = reader.graph(data["nodes"])
    except (KeyError, AttributeError) as error:  # the model or an operator is not as it was
        raise CacheMiss from error
    inputs, source = _INPUTS.validate_python(data["inputs"])
    axes = {reader.symbols[symbol]: name for symbol, name, _ in data["axes"]}
    program = Program(
        model.place,
        graph,
        tensors,
        inputs,
        tuple(data["outputs"]),
        axes,
        data["context"],
        positions_in_keys=list(data["positions_in_keys"]),
        encoder_input=source,
    )
    if digests.of_values(program_text(program)) != data["text"]:
        raise CacheMiss
    return program


def _state(model: Model) -> dict[str, torch.Tensor]:
    module = model.module
    if isinstance(module, ExportedProgram):
        found = {**module.state_dict, **module.constants}
        return {name: item for name, item in found.items() if isinstance(item, torch.Tensor)}
    return dict([*module.named_parameters(), *module.named_buffers()])


def _encoded_node(node: Node) -> list[Any]:
    target = "getitem" if node.target is operator.getitem else str(node.target)
    given = {key: _encoded(item) for key, item in node.kwargs.items()}
    # All of it: the passes leave notes there, such as the values that the runner must refuse in an input.
    meta = {key: _encoded(item) for key, item in node.meta.items()}
    return [node.op, node.name, target, [*map(_encoded, node.args)], given, meta]


def _encoded(item: Any) -> Any:
    """A JSON scalar, or else a list that begins with the item's kind."""
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, Node):
        return ["node", item.name]
    if isinstance(item, torch.Tensor):
        return ["tensor", _encoded(item.dtype), _encoded(list(item.shape))]
    if isinstance(item, list | tuple):
        return ["list" if isinstance(item, list) else "tuple", *map(_encoded, item)]
    if isinstance(item, (*_NAMED, torch.device)):
        return ["device" if isinstance(item, torch.device) else "torch", str(item).removeprefix("torch.")]
    if type(item).__name__ in _SYMBOLIC:
        return [type(item).__name__, _encoded_expression(item.node.expr)]
    raise CacheMiss


def _encoded_expression(expr: Any) -> Any:
    if expr.is_Symbol or expr.is_Integer or expr.is_Float:
        return str(expr) if expr.is_Symbol else int(expr) if expr.is_Integer else float(expr)
    kind = type(expr)
    if not expr.args or kind not in (getattr(home, kind.__name__, None) for home in (functions, sympy)):
        raise CacheMiss
    return [kind.__module__ == functions.__name__, kind.__name__, *map(_encoded_expression, expr.args)]


class _Reader:
    def __init__(self, axes: list[tuple[str, str, int]]) -> None:
        self._shapes = ShapeEnv(specialize_zero_one=False)
        self._fake = FakeTensorMode(shape_env=self._shapes)
        self.symbols = {
            symbol: self._shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            for symbol, name, hint in axes
        }
        self._hints = {self.symbols[symbol]: sympy.Integer(hint) for symbol, _, hint in axes}
        self._nodes: dict[str, Node] = {}
        self._fakes: dict[str, torch.Tensor] = {}

    def graph(self, nodes: list[Any]) -> Graph:
        graph = Graph()
        for op, name, target, args, kwargs, meta in nodes:
            called = _operator(target) if op == "call_function" else target
            node = self._nodes[name] = graph.create_node(op, called, name=name)
            node.name, node.args = name, tuple(map(self.item, args))
            node.kwargs = {key: self.item(item) for key, item in kwargs.items()}
            node.meta = {key: self.item(item) for key, item in meta.items()}
        return graph

    def item(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, *parts = data
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self.item, parts))
        if kind == "tensor":
            if (text := repr(parts)) not in self._fakes:
                dtype, sizes = map(self.item, parts)
                with self._fake, self._shapes.suppress_guards():
                    self._fakes[text] = torch.empty(sizes, dtype=dtype)
            return self._fakes[text]
        if kind in _SYMBOLIC:
            expr = self._expression(parts[0])
            if kind == "SymBool":
                return self._shapes.create_symboolnode(expr)
            make = self._shapes.create_symintnode if kind == "SymInt" else self._shapes.create_symfloatnode
            return make(expr, hint=_SYMBOLIC[kind](expr.xreplace(self._hints)))
        if kind == "node":
            return self._nodes[parts[0]]
        return torch.device(parts[0]) if kind == "device" else getattr(torch, parts[0])

    def _expression(self, data: Any) -> Any:
        """No text reaches sympy, which would evaluate it."""
        if not isinstance(data, list):
            return self.symbols[data] if isinstance(data, str) else sympy.sympify(data)
        kind = getattr(functions if data[0] else sympy, data[1])
        if not (isinstance(kind, type) and issubclass(kind, sympy.Basic)):
            raise CacheMiss
        return kind(*map(self._expression, data[2:]))


def _operator(name: str) -> Any:
    return operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
