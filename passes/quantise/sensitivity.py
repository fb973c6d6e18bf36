"""Estimates how much rounding each matrix would harm the outputs, from one backward pass for each case.

To second order, noise of variance `v` in a matmul's result causes a KL divergence of `g² · v / 2`, where `g`
is the gradient there of a random projection of the logits whose covariance is their Fisher matrix. `v`
follows from the sizes of the weights and the inputs, so nothing is rounded until its format is chosen.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qplan.data import rotation
from qplan.data.formats import FORMATS, GROUP, WeightFormat
from qplan.data.spill import Spill
from qplan.passes import heap
from qplan.passes.experts import places_by_expert
from qplan.passes.interpret import Inputs, call, interpret
from qplan.passes.lazy import as_stored, rows_of
from qplan.passes.ops import EXPERTS, aten
from qplan.passes.program import Program, is_call
from qplan.passes.quantise.feedback import after_feedback
from qplan.passes.quantise.matrices import Storage, bears_rotation
from qplan.passes.quantise.outputs import logits_index

_MATRICES_BETWEEN_TRIMS = 8
_TILE_VALUES = 2**17
_PEAK_IN_SIGMAS = 3  # as in WeightFormat.distortion

# From the squared gradient of a reader's result, twice the first two fields of its Sensitivity.
_Harm = Callable[[Tensor], tuple[Tensor, Tensor]]


class Sensitivity(NamedTuple):
    """Of one matrix, in nats over all the cases."""

    weights: float  # from rounding it with a distortion of 1
    inputs: float  # likewise its inputs, which an integer matmul rounds to 8 bits
    rotated: bool = False  # it is to be, and its inputs allow that

    def harm(self, form: WeightFormat) -> float:
        return self.weights * form.distortion + self.inputs * FORMATS["int8"].distortion * form.integer


def sensitivities(
    program: Program,
    matrices: Mapping[Node, list[Node]],
    storages: Mapping[Node, Storage],
    cases: Sequence[Inputs],
    seed: int,
    feedback: bool = False,
    scratch: Path | None = None,
    advance: Callable[[Node], None] = lambda _: None,
) -> dict[Node, Sensitivity]:
    """`feedback`: there are samples to fit the rounding to.

    What the backward pass needs waits on disk, in `scratch`. `advance` hears of each matrix in each pass.
    """
    weight_of = {reader: weight for weight, readers in matrices.items() for reader in readers}
    generator, leaves, count = torch.Generator().manual_seed(seed), [], 0
    sums = {weight: torch.zeros(2, dtype=torch.float64) for weight in matrices}
    rotated: dict[Node, bool] = {}

    def harm_of(node: Node, weight: Node, args: list[Any], result: Tensor) -> _Harm:
        storage = storages[weight]
        if is_call(node, aten.embedding.default):
            return _of_lookup(result, rotated.get(weight, storage.rotated))
        if is_call(node, aten.convolution.default):
            return _of_convolution(node, args[0].detach(), program.lazily(weight), args[3:])
        x, matrix = args[0].detach().reshape(-1, args[0].shape[-1]), program.lazily(weight)
        if weight not in rotated:
            rotated[weight] = storage.rotated and bears_rotation(matrix, x.square().sum(0))
        if is_call(node, *EXPERTS):
            return _of_experts(x, matrix, rotated[weight], feedback, *args[3:])
        return _of_linear(x, matrix, rotated[weight], feedback)

    def add(weight: Node, harm: _Harm, gradient: Tensor) -> None:
        sums[weight] += torch.stack(harm(gradient.square().nan_to_num_(0, 0, 0))).nan_to_num(0, 0, 0) / 2
        advance(weight)

    def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal count
        result = call(node, args, kwargs)
        if (weight := weight_of.get(node)) is None or not result.numel():
            return result
        with torch.no_grad():
            harm = harm_of(node, weight, args, result.detach())
        if not result.requires_grad:
            leaves.append(result := result.detach().requires_grad_())
        result.register_hook(functools.partial(add, weight, harm))
        advance(weight)
        if not (count := count + 1) % _MATRICES_BETWEEN_TRIMS:
            heap.trim()
        return result

    for case in cases:
        leaves.clear()
        with torch.enable_grad(), _offloaded(Spill(scratch)):
            outputs = interpret(program, case, compute)
        index = logits_index(program)
        if probed := [x for x in (outputs if index is None else [outputs[index]]) if x.requires_grad]:
            probes = [_probe(x.detach(), index is not None, generator) for x in probed]
            torch.autograd.grad(probed, leaves, probes, allow_unused=True)
    return {
        w: Sensitivity(float(a), float(b), rotated.get(w, storages[w].rotated)) for w, (a, b) in sums.items()
    }


def _of_linear(x: Tensor, matrix: Tensor, rotated: bool, feedback: bool) -> _Harm:
    energy = _measured(after_feedback(x, rotated) if feedback else x, rotated)[0]
    spread = _measured(x, rotated)[1]

    def harm(squares: Tensor) -> tuple[Tensor, Tensor]:
        return _of_rows(squares.reshape(len(energy), -1), as_stored(matrix), energy, spread, rotated)

    return harm


def _of_experts(
    x: Tensor,
    matrix: Tensor,
    rotated: bool,
    feedback: bool,
    chosen: Tensor,
    experts: int,
    shares: Tensor | None = None,
) -> _Harm:
    """With `shares`, each choice has a row of `x`. An expert has too few of those for feedback to count."""
    energy = _measured(after_feedback(x, rotated) if feedback and shares is None else x, rotated)[0]
    spread, height, rows_per_token = _measured(x, rotated)[1], len(matrix) // experts, chosen.shape[-1]
    factors = None if shares is None else shares.detach().reshape(-1, 1).square()

    def harm(squares: Tensor) -> tuple[Tensor, Tensor]:
        squares, stacked, total = squares.reshape(-1, height), rows_of(matrix), torch.zeros(2)
        for expert, places in places_by_expert(chosen):
            tokens, own = places // rows_per_token, stacked[expert * height : (expert + 1) * height]
            part, at = (
                (squares[places], tokens) if factors is None else (squares[tokens] * factors[places], places)
            )
            total += torch.stack(_of_rows(part, own, energy[at], spread[at], rotated))
        return total[0], total[1]

    return harm


def _of_rows(
    squares: Tensor, matrix: Tensor, energy: Tensor, spread: Tensor, rotated: bool
) -> tuple[Tensor, Tensor]:
    """`energy` and `spread` are those of the matrix's inputs."""
    tiles = matrix.split(max(1, _TILE_VALUES // matrix.shape[1]))
    sizes = torch.cat([torch.cat(_measured(tile.float(), rotated), 1) for tile in tiles])
    by_energy, by_spread = (squares @ sizes).chunk(2, 1)
    return (by_spread * energy).sum(), (by_energy * spread).sum()


def _of_convolution(node: Node, x: Tensor, filters: Tensor, geometry: Sequence[Any]) -> _Harm:
    def spread(tensor: Tensor) -> Tensor:
        return _measured(tensor, False)[1].repeat_interleave(GROUP, -1)[..., : tensor.shape[-1]]

    def harm(squares: Tensor) -> tuple[Tensor, Tensor]:
        weights = as_stored(filters).float()
        by_weights = [x.square(), spread(weights.flatten(1)).reshape(weights.shape)]
        by_inputs = [spread(x.movedim(1, -1)).movedim(-1, 1), weights.square()]
        first, second = (call(node, [*pair, None, *geometry], {}) for pair in (by_weights, by_inputs))
        return (squares * first).sum(), (squares * second).sum()

    return harm


def _of_lookup(rows: Tensor, rotated: bool) -> _Harm:
    spread = _measured(rows, rotated)[1]
    return lambda squares: ((_measured(squares.sqrt(), rotated)[0] * spread).sum(), torch.zeros(()))


def _measured(x: Tensor, rotated: bool) -> tuple[Tensor, Tensor]:
    """For each group of the last axis: its sum of squares, and the variance that its scale is set for.

    Rotation keeps the first, and makes the values normal. Without it, the scale follows the largest.
    """
    group = rotation.run_for(x.shape[-1]) if rotated else GROUP
    squares = (x if x.shape[-1] % group == 0 else F.pad(x, (0, -x.shape[-1] % group))).square()
    energy = (groups := squares.unflatten(-1, (-1, group))).sum(-1)
    return energy, energy / group if rotated else groups.amax(-1) / _PEAK_IN_SIGMAS**2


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
