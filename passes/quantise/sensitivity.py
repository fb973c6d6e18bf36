"""Measures how much each quantised matrix harms the outputs, from one backward pass for each case.

To second order, the KL divergence that an error `e` in a matmul's result causes is `(g · e)² / 2`, where
`g` is the gradient there of a random projection of the logits whose covariance is their Fisher matrix.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qplan.data.spill import Spill
from qplan.passes import heap
from qplan.passes.interpret import Inputs, call, interpret, operand
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call
from qplan.passes.quantise.engine_rounding import as_engines_round
from qplan.passes.quantise.outputs import logits_index

_MATRICES_BETWEEN_TRIMS = 8


def harm_by_matrix(
    program: Program,
    matrices: Mapping[Node, list[Node]],
    cases: Sequence[Inputs],
    seed: int,
    scratch: Path | None = None,
    advance: Callable[[Node], None] = lambda _: None,
) -> dict[Node, float]:
    """For the matrices that `program` has narrowed, with the rounding that engines add to their inputs.

    What the backward pass needs waits on disk, in `scratch`. `advance` hears of each matrix in each pass.
    """
    exact, rounded = dataclasses.replace(program, quantised={}), as_engines_round(program, "fp32")
    weight_of = {reader: weight for weight in program.quantised for reader in matrices[weight]}
    generator = torch.Generator().manual_seed(seed)
    harm: defaultdict[Node, float] = defaultdict(float)
    dials: list[tuple[Node, Tensor]] = []

    def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = call(node, args, kwargs)
        if (weight := weight_of.get(node)) is None:
            return result
        with torch.no_grad():
            args[node.args.index(weight)] = operand(program, weight, node)
            error = rounded(node, args, kwargs) - result
        # A zero for each token or pixel, whose gradient is `g · e` there.
        channels = 1 if is_call(node, aten.convolution.default) else -1
        dials.append((weight, torch.zeros_like(error.narrow(channels, 0, 1), requires_grad=True)))
        advance(weight)
        if not len(dials) % _MATRICES_BETWEEN_TRIMS:
            heap.trim()
        dials[-1][1].register_hook(lambda _: advance(weight))
        return torch.addcmul(result, dials[-1][1], error)

    for case in cases:
        dials.clear()
        with torch.enable_grad(), _offloaded(Spill(scratch)):
            outputs = interpret(exact, case, compute)
        index = logits_index(program)
        probed = [x for x in (outputs if index is None else [outputs[index]]) if x.requires_grad]
        if not probed:
            continue
        probes = [_probe(x.detach(), index is not None, generator) for x in probed]
        slopes = torch.autograd.grad(probed, [dial for _, dial in dials], probes, allow_unused=True)
        for (weight, _), slope in zip(dials, slopes, strict=True):
            if slope is not None:
                harm[weight] += float(slope.nan_to_num(0, 0, 0).square().sum()) / 2
    return dict(harm)


def _offloaded(spill: Spill) -> torch.autograd.graph.saved_tensors_hooks:
    def pack(tensor: Tensor) -> Any:
        tensor = tensor.detach()
        return spill.put(tensor.numpy()) if tensor.dtype == torch.float32 else tensor

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda saved: saved if isinstance(saved, Tensor) else torch.from_numpy(saved())
    )


def _probe(output: Tensor, logits: bool, generator: torch.Generator) -> Tensor:
    """For other outputs than logits, harm is the squared error relative to the output's size."""
    noise = torch.randn(output.shape, generator=generator)
    if not logits:
        return noise / output.nan_to_num(0, 0, 0).norm().clamp(min=1e-12)
    chances = output.softmax(-1)
    noise *= chances.sqrt()
    return noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1)
