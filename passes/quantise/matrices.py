"""Which weights may be quantised, and how many bytes may go on keeping some at more bits."""

import math
from collections.abc import Collection, Mapping

import torch
from torch.fx import Node

from qplan.data import rotation
from qplan.data.formats import FORMATS, FormatName, bits_of
from qplan.data.target import Workload
from qplan.passes.lazy import as_stored
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape, value

_ARGUMENT: dict[object, int] = {
    aten.linear.default: 1,
    aten.convolution.default: 1,
    aten.embedding.default: 0,
}


def find_matrices(program: Program) -> dict[Node, list[Node]]:
    """Each float weight that only matmuls and lookups read, as their matrix, with those readers.

    Any other reader would need an fp32 copy beside the quantised one.
    """
    found = {}
    for weight in filter(is_constant, program.graph.nodes):
        readers = sorted(user for user in weight.users if not is_constant(user))
        only_matrix = readers and all(_reads_as_matrix(reader, weight) for reader in readers)
        if only_matrix and value(weight).dtype == torch.float32 and value(weight).numel():
            found[weight] = readers
    return found


def _reads_as_matrix(reader: Node, weight: Node) -> bool:
    if is_call(reader, aten.convolution.default) and arguments(reader)["transposed"]:
        return False  # its rows are inputs
    places = [index for index, argument in enumerate(reader.args) if argument is weight]
    return places == [_ARGUMENT.get(reader.target)]


def is_matmul(node: Node) -> bool:
    return is_call(node, aten.linear.default, aten.convolution.default)


def whole_rows(readers: list[Node], workload: Workload) -> bool:
    """A matmul of integers can be scaled only once it is summed, so it has one scale for each row."""
    return workload.integer_activations and any(map(is_matmul, readers))


def can_rotate(weight: Node, readers: list[Node], workload: Workload) -> bool:
    matmuls = all(is_call(x, aten.linear.default) and not is_constant(x.args[0]) for x in readers)
    fits = len(shape(weight)) == 2 and shape(weight)[1] % rotation.BLOCK == 0
    return matmuls and fits and workload.format.rotates and not workload.integer_activations


def rotatable(
    matrices: Mapping[Node, list[Node]], rotating: Collection[Node], workload: Workload
) -> set[Node]:
    """The matrices that can be rotated, and that only nodes in `rotating` read."""
    return {
        weight
        for weight, readers in matrices.items()
        if all(reader in rotating for reader in readers) and can_rotate(weight, readers, workload)
    }


def column_energy(matrix: torch.Tensor) -> torch.Tensor:
    """The sum of the squares of each column."""
    return torch.stack([part.float().square().sum(0) for part in as_stored(matrix).split(64)]).sum(0).double()


def bytes_at(
    weight: Node, precision: FormatName, one_scale_a_row: bool = False, rotated: bool = False
) -> int:
    rows, columns = shape(weight)[0], math.prod(shape(weight)[1:])
    group = rotation.run_for(columns) if rotated else columns if one_scale_a_row else None
    return FORMATS[precision].bytes(rows, columns, group)


def allowance(weight: Node, readers: list[Node], workload: Workload, rotated: bool) -> float:
    """A matrix's bytes, with its share of those for keeping some at more bits."""
    saves = rotated and not workload.format.spends_saved_scales
    return bytes_at(weight, workload.weights, whole_rows(readers, workload), saves) * (
        1 + spare_share(workload)
    )


def spare_share(workload: Workload) -> float:
    """Nothing with integer activations, whose hardware takes int8 alone."""
    return 0.0 if workload.integer_activations else workload.format.spare_share


def held_bytes(
    program: Program, workload: Workload, least: FormatName, rotates: bool = False
) -> dict[Node, int]:
    """Of each quantised matrix, in an engine that widens anything under the precision `least`.

    Until the program is quantised, nobody knows which matrices keep more bits, so all share the spare bytes.
    """
    if program.quantised:
        # Elsewhere, a rotated matrix may have its scales repeated for every GROUP.
        return {
            weight: quantised.bytes
            if quantised.format.bits >= bits_of(least) and (rotates or not quantised.rotated)
            else bytes_at(weight, max(quantised.precision, least, key=bits_of))
            for weight, quantised in program.quantised.items()
        }
    if not FORMATS[least].lossy:
        return {}
    return {
        weight: math.ceil(
            allowance(weight, readers, workload, rotates and can_rotate(weight, readers, workload))
        )
        if least == workload.weights
        else bytes_at(weight, least, whole_rows(readers, workload))
        for weight, readers in find_matrices(program).items()
    }
