"""Names a program's graph and weights by their content."""

import numpy as np
import torch
from torch.fx import Node

from qplan.cache import digests
from qplan.passes.program import Program


def bytes_of(array: torch.Tensor | np.ndarray) -> memoryview:
    """The elements in order. It copies only what is not contiguous."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    flat = array.detach().resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8).numpy().data


class Weights:
    """Hashes each array once in a build."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}  # the array is held, so that its id stays its own

    def digest(self, program: Program, nodes: list[Node] | None = None) -> str:
        """Of the tensors and narrow forms among `nodes`, or else in the whole graph."""
        arrays: list[torch.Tensor | np.ndarray] = []
        for node in program.graph.nodes if nodes is None else nodes:
            if node.op == "get_attr":
                arrays.append(program.tensors[str(node.target)])
            if narrow := program.narrow.get(node):
                arrays += [part for part in (narrow.codes, narrow.scales) if part is not None]
        return digests.of_values(digests.each(self.of, arrays))

    def of(self, array: torch.Tensor | np.ndarray) -> str:
        if id(array) not in self._known:
            self._known[id(array)] = array, digests.of_bytes(bytes_of(array))
        return self._known[id(array)][1]
