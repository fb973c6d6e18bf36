"""Which weights may be quantised, in which formats, and how many bytes they may take."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch.fx import Node

from qplan.data import rotation
from qplan.data.formats import FORMATS, LOOKUP_FORMATS, STORED, FormatName, StoredName, bits_of
from qplan.data.target import Workload
from qplan.data.weights import QuantisedWeight
from qplan.passes.file_weights import asked_of, kept_format
from qplan.passes.lazy import as_stored
from qplan.passes.ops import LINEAR, aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape, value
from qplan.passes.quantise.experts import active_share, is_router

# Of a matrix's largest magnitude. Outside, float16 values and scales overflow or lose their digits.
RANGE = (2.0**-12, 65504.0)
_ARGUMENT: dict[object, int] = {
    **dict.fromkeys(LINEAR, 1),
    aten.convolution.default: 1,
    aten.embedding.default: 0,
}


@dataclass(frozen=True)
class Storage:
    """The ways in which one matrix may be stored."""

    weight: Node
    formats: tuple[StoredName, ...]  # narrowest first
    allowance: float  # its even share of all the matrices' bytes
    rotated: bool
    whole_rows: bool
    active: float = 1.0  # the share of it that a token reads

    def bytes(self, precision: StoredName) -> int:
        return bytes_at(self.weight, precision, self.whole_rows, self.rotated)

    def at_least(self, bits: int) -> Self:
        """Without its narrower formats, if it has others."""
        wide = tuple(name for name in self.formats if bits_of(name) >= bits) or self.formats[-1:]
        return replace(self, formats=wide, allowance=max(self.allowance, self.bytes(wide[0])))

    def unrotated(self) -> Self:
        """For a matrix that does not bear rotation, whose tiny weights must then be able to round to zero."""
        return replace(self, rotated=False, formats=tuple(dict.fromkeys(map(with_zero, self.formats))))


def with_zero(precision: StoredName) -> StoredName:
    """The narrowest format with as many bits that has a level at zero."""
    rows = (row for row in STORED.values() if row.bits >= bits_of(precision) and 0 in (row.levels or (0,)))
    return min(rows, key=lambda row: row.bits).name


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
    """Whether it can take integer activations. Experts cannot: a sum over them has no one scale."""
    return is_call(node, aten.linear.default, aten.convolution.default)


def reads_matrix(node: Node) -> bool:
    """Whether it is a matmul or a lookup."""
    return is_call(node, *_ARGUMENT)


def whole_rows(readers: list[Node], workload: Workload) -> bool:
    """A matmul of integers can be scaled only once it is summed, so it has one scale for each row."""
    return workload.integer_activations and any(map(is_matmul, readers))


def can_rotate(weight: Node, readers: list[Node], workload: Workload) -> bool:
    """Where bits are scarce, so can a table that a matmul reads. A lookup turns its rows back."""
    scarce = workload.bits or workload.format.tabled
    matmuls = [reader for reader in readers if not (scarce and is_call(reader, aten.embedding.default))]
    linear = all(is_call(x, *LINEAR) and not is_constant(x.args[0]) for x in matmuls)
    fits = len(shape(weight)) == 2 and shape(weight)[1] % rotation.BLOCK == 0
    return bool(matmuls) and linear and fits and workload.format.rotates and not workload.integer_activations


def storage_of(weight: Node, readers: list[Node], workload: Workload, rotates: bool) -> Storage:
    """`rotates`: only engines with that capability read it."""
    if kept := kept_format(weight, workload):
        return Storage(weight, (kept,), bytes_at(weight, kept), False, False)
    if asked := asked_of(weight, workload):
        way = storage_of(weight, readers, asked[0], rotates)
        return way.at_least(asked[1])
    rotated, whole = rotates and can_rotate(weight, readers, workload), whole_rows(readers, workload)
    form, tables = workload.format, [row.name for row in LOOKUP_FORMATS.values()]
    formats: list[StoredName] = [form.name]
    allowance: float = bytes_at(weight, form.name, whole, rotated)
    if workload.bits:
        formats = [*tables, "int8"] if rotates else ["int4", "int8"]
        if not rotated:  # even levels are then as good, and their kernel is quicker
            formats = ["int4" if name == "lut4" else name for name in formats]
        allowance = workload.bits * value(weight).numel() / 8
    elif rotated and form.tabled:
        formats = [name for name in (*tables, "int8") if bits_of(name) >= form.bits]
        allowance = form.mean_bits * value(weight).numel() / 8
    elif form.wider and form.spare_share and not workload.integer_activations:  # their hardware is int8 alone
        formats.append(form.wider)
        allowance *= 1 + form.spare_share
    way = Storage(weight, tuple(formats), allowance, rotated, whole, max(map(active_share, readers)))
    # No gradient shows the harm of a token that is sent to another expert.
    return way.at_least(bits_of("int8")) if is_router(readers) else way


def storages(
    matrices: Mapping[Node, list[Node]], workload: Workload, rotating: Collection[Node]
) -> dict[Node, Storage]:
    """`rotating`: the readers that run on an engine with that capability."""
    return {
        weight: storage_of(weight, readers, workload, all(reader in rotating for reader in readers))
        for weight, readers in matrices.items()
    }


def column_energy(matrix: torch.Tensor) -> torch.Tensor:
    """The sum of the squares of each column."""
    return torch.stack([part.float().square().sum(0) for part in as_stored(matrix).split(64)]).sum(0).double()


def bears_rotation(matrix: torch.Tensor, inputs: torch.Tensor | None) -> bool:
    """Rotation gives all weights of a block one error, which a huge input with tiny weights magnifies.

    `inputs`: the sum of the squares that each column is multiplied with, if known.
    """
    stored = as_stored(matrix)
    if max(map(abs, stored.aminmax())) < RANGE[0] * rotation.BLOCK**0.5:  # a sparse row shrinks by that much
        return False
    if inputs is None:
        return True
    weights, inputs = column_energy(stored), inputs.double()
    return bool(inputs.max() / rotation.BLOCK * weights.mean() <= inputs @ weights)


def bytes_at(
    weight: Node, precision: StoredName, one_scale_a_row: bool = False, rotated: bool = False
) -> int:
    rows, columns = shape(weight)[0], math.prod(shape(weight)[1:])
    group = rotation.run_for(columns) if rotated else columns if one_scale_a_row else None
    return STORED[precision].bytes(rows, columns, group)


def held_bytes(
    program: Program, workload: Workload, least: FormatName, rotates: bool = False
) -> dict[Node, int]:
    """Of each quantised matrix, in an engine that holds the workload's format, or else widens it to `least`.

    Until the program is quantised, nobody knows which matrices get more bits, so all share the spare bytes.
    """
    widens = least != workload.weights

    def held(weight: Node, quantised: QuantisedWeight) -> int:
        if widens and quantised.format.bits < bits_of(least):
            return bytes_at(weight, least)
        if rotates or not (quantised.rotated or quantised.format.levels):
            return quantised.bytes
        # Another engine may repeat the scales for every GROUP.
        return bytes_at(weight, "int8" if quantised.format.levels else quantised.precision)

    def expected(weight: Node, readers: list[Node]) -> int:
        if widens:
            return bytes_at(weight, least, whole_rows(readers, workload))
        storage = storage_of(weight, readers, workload, rotates)
        return max(math.ceil(storage.allowance), storage.bytes(storage.formats[0]))

    if program.quantised:
        return {weight: held(weight, quantised) for weight, quantised in program.quantised.items()}
    if not FORMATS[least].lossy:
        return {}
    return {weight: expected(weight, readers) for weight, readers in find_matrices(program).items()}
