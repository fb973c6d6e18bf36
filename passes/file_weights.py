"""Decides what becomes of each matrix of a model whose file is quantised already.

One that a format of qplan's holds exactly keeps its integers and scales. Any other is rounded again, by
default to about the size that it had in the file.
"""

import dataclasses
import operator
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qplan.data.file_format import FLOATS, FileFormat, joined
from qplan.data.formats import BITS_RANGE, FORMATS, GROUP, FormatName, bits_of
from qplan.data.target import Workload
from qplan.data.weights import Deferred, QuantisedWeight
from qplan.passes.lazy import encoding_of, in_pieces
from qplan.passes.ops import LINEAR, aten
from qplan.passes.program import Program, ancestors, is_call, shape, value

# Each value of their result is a value of their first argument.
MOVES = (
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.expand.default),
    *(aten.permute.default, aten.t.default, aten.transpose.int, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.slice.Tensor, aten.select.int),
    *(aten.index_select.default, aten.index.Tensor, aten.cat.default, aten.stack.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)
_KEY = "file_format"
_SPARE_SHARE = 0.1  # of a file's quantised bytes, that may be added to the matrices which are rounded again
_SCALE_ERROR = 2.0**-10  # of a matrix's largest scale: what float16 makes of a wider one


def mark_file_formats(program: Program) -> None:
    """Notes on each of a quantised model's own tensors how its file holds it."""
    nodes = program.graph.find_nodes(op="get_attr")
    encodings = {node: encoding_of(program.tensors[str(node.target)]) for node in nodes}
    if any(encodings.values()):
        for node, encoding in encodings.items():
            node.meta[_KEY] = encoding.format if encoding else FLOATS


def is_quantised_file(program: Program) -> bool:
    return any(_KEY in node.meta for node in program.graph.find_nodes(op="get_attr"))


def file_format(constant: Node) -> FileFormat | None:
    """None unless the model's file is quantised."""
    if constant.op == "get_attr":
        return constant.meta.get(_KEY)
    if not is_call(constant, *MOVES):
        operands = filter(None, map(file_format, constant.all_input_nodes))
        return min((each.inexact for each in operands), key=lambda each: each.bits, default=None)
    parts = moved_by(constant)
    found = [each for each in map(file_format, parts) if each]
    if len(found) < 2:
        return next((each.inexact if parts[1:] else each for each in found), None)
    return joined([(file_format(part) or FLOATS, value(part).numel()) for part in parts])


def following_file(workload: Workload, matrices: Collection[Node]) -> Workload:
    """The default for a quantised file: the integer format whose rates are nearest to its matrices'."""
    sizes = [(each, value(w).numel()) for w in matrices if (each := file_format(w)) and each.labels]
    if not sizes or workload.states_weights or workload.format.lossy:
        return workload
    weights = workload.with_bits(_held_bits(sizes)).weights
    again = sum(count for each, count in sizes if not each.compact)
    spare = _SPARE_SHARE * sum(each.bits * count for each, count in sizes) / max(1, again)
    return dataclasses.replace(workload, weights=weights, file_weights=weights, file_spare_bits=spare)


def kept_format(weight: Node, workload: Workload) -> FormatName | None:
    """The format in which a matrix is to have its file's values, unless it is to be rounded."""
    found = file_format(weight)
    if not found or not workload.format.integer or workload.integer_activations:
        return None
    if workload.follows_file and not found.labels:
        return "fp16"
    if not found.exact:
        return None
    if most := found.bits + workload.file_spare_bits if workload.follows_file else workload.bits:
        unasked = found.compact if workload.follows_file else None
        return found.exact if FORMATS[found.exact].mean_bits <= most else unasked
    return workload.weights if bits_of(found.exact) <= workload.format.bits else None


def asked_of(weight: Node, workload: Workload) -> tuple[Workload, int] | None:
    """If its file decides: the workload to round a matrix by, and the fewest bits that a value may get."""
    if not workload.follows_file or not (found := file_format(weight)):
        return None
    bits, widest = max(found.bits + workload.file_spare_bits, BITS_RANGE[0]), FORMATS["int8"]
    if bits >= widest.mean_bits:
        return workload.with_bits(widest.bits), widest.bits
    return workload.with_bits(bits), int(found.bits)


def fate_of(weight: Node, workload: Workload) -> str:
    """In a word, what its file adds to the workload in deciding a matrix's format."""
    if asked := asked_of(weight, workload):
        return kept_format(weight, workload) or f"{asked[0].bits:.2f}-bit"
    return kept_format(weight, workload) or "rounded"


def is_beside_kept(readers: Collection[Node], workload: Workload) -> bool:
    """Whether their input also meets a matrix whose integers are kept, which bears no scaling."""
    others = (x for reader in readers for source in reader.all_input_nodes[:1] for x in source.users)
    linear = (x for x in others if is_call(x, *LINEAR))
    kept = (kept_format(x.args[1], workload) for x in linear)  # type: ignore[arg-type]
    return any(name and FORMATS[name].integer for name in kept)


def unrounded(program: Program, weight: Node, workload: Workload) -> QuantisedWeight | None:
    """A matrix with its file's own integers and scales. None if it must be rounded.

    That is also so where the model has moved values out of their groups, which only the scales can show.
    """
    if not (name := kept_format(weight, workload)) or not FORMATS[name].integer:
        return None
    leaves = {x: encoding_of(program.tensors[str(x.target)]) for x in ancestors([weight]) if _KEY in x.meta}
    factors = {leaf: each.factors for leaf, each in leaves.items() if each and each.factors}
    quants, steps = (
        program.lazily(weight, {leaf: pair[part] for leaf, pair in factors.items()}) for part in (0, 1)
    )
    if len(shape(weight)) != 2 or (scales := _by_group(steps)) is None:
        return None

    def load() -> np.ndarray:
        return torch.cat([part.to(torch.int8) for part in in_pieces(quants)]).numpy()

    return QuantisedWeight(name, Deferred(tuple(quants.shape), load), scales, unrounded=True)


def remark(program: Program, matrices: Collection[Node], workload: Workload) -> str | None:
    """Says which of a file's quantised matrices are kept, and which rounded again."""
    formats = {w: each for w in matrices if (each := file_format(w)) and each.labels}
    if not formats:
        return None
    if not workload.format.integer:
        return f"the file's quantised matrices are widened to {workload.weights}"

    def is_kept(weight: Node) -> bool:
        done = program.quantised.get(weight)
        return done.unrounded if done else bool(kept_format(weight, workload))

    def named(weights: list[Node]) -> str:
        labels = sorted({label for weight in weights for label in formats[weight].labels})
        return f"{len(weights)} of the file's {len(formats)} quantised matrices ({', '.join(labels)})"

    kept, again = [w for w in formats if is_kept(w)], [w for w in formats if not is_kept(w)]
    parts = [f"{named(kept)} keep their values"] if kept else []
    if again:
        parts.append(f"{named(again)} are rounded again, and the quality report measures what that costs")
    asked = ((asked_of(weight, workload) or [workload])[0] for weight in again)
    if any((each.bits or each.format.bits) < bits_of("int8") for each in asked):
        parts.append("--weights int8 loses less")
    sizes = [(each, value(weight).numel()) for weight, each in formats.items()]
    had, (low, high) = joined(sizes).bits, BITS_RANGE
    if workload.follows_file and _held_bits(sizes) > had * (1 + _SPARE_SHARE) and low <= had <= high:
        parts.append(f"exact values take more bytes than the file, whose size --bits {had:.1f} would keep")
    return "; ".join(parts)


def _held_bits(sizes: Collection[tuple[FileFormat, int]]) -> float:
    """The mean for a value by default, before any spare bits. Each format comes with its number of values."""
    total = sum((FORMATS[each.compact].mean_bits if each.compact else each.bits) * n for each, n in sizes)
    return total / sum(count for _, count in sizes)


def moved_by(move: Node) -> list[Node]:
    """The tensors whose values one of MOVES takes."""
    first = move.args[0]
    return [*first] if isinstance(first, list | tuple) else [first]  # type: ignore[list-item]


def _by_group(steps: Tensor) -> np.ndarray | None:
    """From a scale for each value, float16 ones for each group. None if a group has several."""
    found = []
    for part in in_pieces(steps):
        firsts = part[:, ::GROUP].contiguous()
        if not torch.equal(firsts.repeat_interleave(GROUP, 1)[:, : part.shape[1]], part):
            return None
        found.append(firsts.float())
    scales = torch.cat(found)
    fits = (scales.half() - scales).abs().max() <= _SCALE_ERROR * scales.abs().max()
    return scales.half().numpy() if fits else None
