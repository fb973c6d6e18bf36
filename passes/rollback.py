"""Undoes in-place rewrites of a program's graph, for work that may have to be done again in another way."""

import contextlib
from collections.abc import Iterator

from qplan.passes.program import Program


@contextlib.contextmanager
def undone_on_error(*programs: Program) -> Iterator[None]:
    """The block may add nodes and tensors, and change arguments. It must erase no node."""
    arguments = {node: (node.args, node.kwargs) for program in programs for node in program.graph.nodes}
    tensors = [set(program.tensors) for program in programs]
    try:
        yield
    except Exception:
        for node, before in arguments.items():
            if node.args is not before[0] or node.kwargs is not before[1]:
                node.args, node.kwargs = before
        for program, names in zip(programs, tensors, strict=True):
            for node in reversed([node for node in program.graph.nodes if node not in arguments]):
                program.graph.erase_node(node)
            for name in program.tensors.keys() - names:
                del program.tensors[name]
        raise
