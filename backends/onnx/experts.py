"""A mixture of experts on ONNX Runtime's CPU provider: a matmul for each, which returns at once with no rows.

Its own MoE and QMoE operators take only a few activations, and one number of bits for all three matrices.
"""

from pathlib import Path

import onnx_ir as ir

from qplan.backends.common import quantised_weights, sorted_experts, weights
from qplan.backends.common.expansion import Expansion, Rule
from qplan.backends.onnx import fused
from qplan.data.formats import GROUP


def rules(folder: Path) -> dict[str, Rule]:
    """`folder`: the stage's, where the stacked weights are stored."""

    def parts(e: Expansion, stacked: ir.Value, experts: int) -> list[ir.Value]:
        """Each expert's, all in one file."""
        tensor = stacked.const_value
        assert tensor is not None
        file, size = weights.store(tensor.numpy(), folder), tensor.nbytes // experts
        rows, *rest = tensor.shape.numpy()
        shape, names = ir.Shape([rows // experts, *rest]), (f"{stacked.name}.{at}" for at in range(experts))
        return [
            e.initializer(
                name,
                ir.ExternalTensor(
                    file, at * size, size, tensor.dtype, shape=shape, name=name, base_dir=folder
                ),
            )
            for at, name in enumerate(names)
        ]

    def matmul(e: Expansion, x: ir.Value, counts: ir.Value, weight: ir.Value, experts: int) -> ir.Value:
        if (x, counts) not in runs:
            runs[x, counts] = list(e.node("Split", [x, counts], {"axis": 0}, experts))
        if quantised_weights.is_integer(e, weight):
            (rows, columns), (quants, scales, bits) = e.stage.quantised[weight].shape, fused.blocks(e, weight)
            layout = {"N": rows // experts, "K": columns, "bits": bits, "block_size": GROUP}
            steps = (quantised_weights.as_float(e, each) for each in parts(e, scales, experts))
            results = [
                e.op("com.microsoft.MatMulNBits", *each, accuracy_level=fused.INT8_INPUTS, **layout)
                for each in zip(runs[x, counts], parts(e, quants, experts), steps, strict=True)
            ]
        else:
            narrow = weight in e.stage.quantised
            stored = parts(e, quantised_weights.halves(e, weight) if narrow else weight, experts)
            results = [
                e.op(
                    "com.microsoft.FusedMatMul",
                    run,
                    quantised_weights.as_float(e, own) if narrow else own,
                    transB=1,
                )
                for run, own in zip(runs[x, counts], stored, strict=True)
            ]
        return e.op("Concat", *results, axis=0)

    runs: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}
    return sorted_experts.rules(matmul)
