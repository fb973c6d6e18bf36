"""Narrows a program's weights, once, so that every engine computes with the same ones."""

import dataclasses

import numpy as np

from qplan.data.target import Precision, Workload
from qplan.data.weights import CODES, GROUP, Narrow
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_constant

_MATRIX = {aten.linear.default: 1, aten.convolution.default: 1, aten.embedding.default: 0}  # its argument


def quantise(program: Program, workload: Workload) -> Program:
    if workload.weights == "fp32":
        return program
    matrices = {node.args[_MATRIX[node.target]] for node in program.graph.nodes if node.target in _MATRIX}
    narrow = {
        node: round_to_nearest(program.evaluate(node).flatten(1).numpy(), workload.weights)
        for node in matrices
        if is_constant(node)
    }
    return dataclasses.replace(program, narrow=narrow)


def round_to_nearest(matrix: np.ndarray, precision: Precision) -> Narrow:
    if precision == "fp16":
        return Narrow(precision, matrix.astype(np.float16))
    (rows, columns), (low, high) = matrix.shape, CODES[precision]
    groups = np.pad(matrix, ((0, 0), (0, -columns % GROUP))).reshape(rows, -1, GROUP)
    scales = (np.take_along_axis(groups, np.abs(groups).argmax(2)[..., None], 2) / low).astype(np.float16)
    codes = np.rint(groups / np.where(scales == 0, 1, scales)).clip(low, high).astype(np.int8)
    return Narrow(precision, codes.reshape(rows, -1)[:, :columns], scales[..., 0])
