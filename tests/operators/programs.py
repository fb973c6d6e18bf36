"""Takes one trace of many samples apart, and joins the parts again, so that no sample is traced twice."""

import dataclasses
import hashlib
import pickle

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from qplan.passes.program import Program, ancestors, value


def extracted(program, inputs, outputs):
    """A copy of what computes these nodes from those placeholders."""
    return _copied(dict.fromkeys([*inputs, *ancestors(outputs)], program), outputs)


def joined(parts):
    """Canonical programs, side by side."""
    owners = {node: part for part in parts for node in part.graph.nodes if node.op != "output"}
    return _copied(owners, [node for part in parts for node in part.outputs])


def _copied(owners, outputs):
    """`owners`: each node's program. Inputs and constants are named by their places."""
    graph, copies, specs, tensors = Graph(), {}, [], {}
    for node in sorted(owners, key=lambda node: node.op != "placeholder"):
        if node.op == "placeholder":
            spec = next(spec for spec in owners[node].inputs if spec.name == node.target)
            specs.append(dataclasses.replace(spec, name=f"x{len(specs)}"))
            copies[node] = graph.placeholder(specs[-1].name)
        elif node.op == "get_attr":
            copies[node] = graph.create_node("get_attr", f"c{len(tensors)}")
            tensors[copies[node].target] = owners[node].tensors[node.target]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = dict(node.meta)
    graph.output(tuple(copies[node] for node in outputs))
    names = tuple(f"y{index}" for index in range(len(outputs)))
    return Program("model", graph, tensors, tuple(specs), names, {})


def fingerprint(program):
    """Equal for two programs that differ only in their names, so that one build serves both."""
    places = {node: f"%{place}" for place, node in enumerate(program.graph.nodes)}

    def described(node):
        notes = {key: note for key, note in node.meta.items() if key != "val"}
        result = value(node) if node.op != "output" else None
        kind = (result.dtype, result.shape) if isinstance(result, torch.Tensor) else None
        if node.op == "get_attr":
            return hashlib.sha256(pickle.dumps(program.tensors[node.target].tolist())).digest(), kind, notes
        target = node.target if node.op == "call_function" else node.op
        return target, map_arg((node.args, node.kwargs), places.__getitem__), kind, notes

    return repr([*map(described, program.graph.nodes)])
