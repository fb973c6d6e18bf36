"""Parts an encoder-decoder's nodes by when they run."""

from torch.fx import Node

from qplan.errors import QplanError
from qplan.passes.program import Program, size_arguments
from qplan.passes.refusals import NO_CACHE


def part(program: Program, nodes: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The encoder; what the decoder derives from the source alone, which also runs once; and the rest."""
    tokens = program.symbol("tokens")
    tokenwise = {program.placeholder(name) for name in ("ids", "positions", "rows")}
    for node in program.graph.nodes:
        if not tokenwise.isdisjoint(node.all_input_nodes) or any(
            size.has(tokens) for size in size_arguments(node)
        ):
            tokenwise.add(node)
    first = next(index for index, node in enumerate(nodes) if node in tokenwise)
    if all(node.op == "placeholder" for node in nodes[:first]):
        raise QplanError(f"{program.place}: no encoder runs ahead of its decoder; {NO_CACHE}")
    later = nodes[first:]
    return nodes[:first], [n for n in later if n not in tokenwise], [n for n in later if n in tokenwise]
