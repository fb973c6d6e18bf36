"""Names a program's weights by their content."""

import hashlib

import numpy as np
import torch
from torch.fx import Node

from qplan.build.cache import digests
from qplan.data.weights import Deferred
from qplan.passes.lazy import LazyWeight, dense, in_pieces
from qplan.passes.program import Program

Array = torch.Tensor | np.ndarray | Deferred
_VALUES_AT_ONCE = 2**15  # PyTorch converts so few on the calling thread


def bytes_of(array: torch.Tensor | np.ndarray) -> memoryview:
    """The elements in order. It copies only what is not contiguous."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    flat = dense(array).detach().resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8).numpy().data


class Weights:
    """Hashes each array once in a build."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}  # the array is held, so that its id stays its own

    def digest(self, program: Program, nodes: list[Node] | None = None) -> str:
        """Of the tensors and quantised weights among `nodes`, or else in the whole graph."""
        arrays: list[Array] = []
        for node in program.graph.nodes if nodes is None else nodes:
            if node.op == "get_attr":
                arrays.append(program.tensors[str(node.target)])
            if quantised := program.quantised.get(node):
                arrays += [part for part in (quantised.values, quantised.scales) if part is not None]
        return digests.of_values(digests.each(self.of, arrays))

    def of(self, array: Array) -> str:
        if id(array) not in self._known:
            self._known[id(array)] = array, _digest(array)
        return self._known[id(array)][1]


def _digest(array: Array) -> str:
    """Hashes an array. A lazy weight counts as its float32 values, however the model was loaded."""
    if not isinstance(array, LazyWeight):
        return digests.of_bytes(bytes_of(array.load() if isinstance(array, Deferred) else array))
    digest = hashlib.sha256()
    for rows in in_pieces(array):
        for part in rows.reshape(-1).split(_VALUES_AT_ONCE):
            digest.update(bytes_of(part.float()))
    return digest.hexdigest()
