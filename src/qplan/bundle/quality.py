"""Measures what a lossy bundle has lost: its emitted stages against fp32 PyTorch, on held-out samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qplan.bundle.reference import eager
from qplan.bundle.samples import Samples
from qplan.data.target import Target
from qplan.errors import NoPlanError, QplanError
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.passes.quantise.outputs import logits_index
from qplan.runtime.engines import Chunk
from qplan.runtime.pipeline import Pipeline

_ROWS = 128  # of logits at a time: a vocabulary is wide
_MORE_BITS = {"int4": "--weights int8", "int8": "--weights fp16", "fp16": "--weights fp32"}


@dataclass(frozen=True)
class Quality:
    data: str
    cases: int
    calibrated: bool  # on other cases of that data
    relative_error: float  # root mean square, of the worst float output
    output: str | None = None  # the one that is read as logits; without one, there are no figures below
    predictions: int = 0  # its rows: tokens, for a decoder
    kl: float | None = None  # mean KL(fp32 ‖ bundle), in nats
    top1: float | None = None  # the share of predictions whose best class is fp32's


def check_limit_applies(program: Program, target: Target) -> None:
    if target.limits.kl is not None and logits_index(program) is None:
        raise QplanError(
            f"{target.place('limits.kl')}: none of the outputs ({', '.join(program.output_names)}) is logits,"
            " so there is no KL divergence to limit; drop the limit, or return them under the key `logits`"
        )


def measure(model: Model, program: Program, pipeline: Pipeline, samples: Samples) -> Quality:
    index = logits_index(program)
    squares = np.zeros((len(program.outputs), 2))  # of each output's error, and of its values
    divergence, agreed, count = 0.0, 0, 0
    for position, found, expected in _pairs(model, program, pipeline, samples):
        if expected.is_floating_point():
            error, values = (x.where(expected.isfinite(), 0).double() for x in (found - expected, expected))
            squares[position] += float(error.square().sum()), float(values.square().sum())
        if position == index:
            ours, theirs = log_chances(found, expected)
            divergence += float((theirs.exp() * (theirs - ours)).where(theirs.isfinite(), 0).sum())
            agreed += int((found.argmax(-1) == expected.argmax(-1)).sum())
            count += expected.shape[:-1].numel()
    relative = float(np.sqrt(squares[:, 0] / squares[:, 1].clip(1e-30)).max())
    if not math.isfinite(relative + divergence):
        raise NoPlanError(
            f"{model.place}: on {samples.origin}, the narrowed model gives NaN or infinity where PyTorch does"
            " not; use more bits"
        )
    common = (samples.origin, len(samples.report), bool(samples.calibration), relative)
    if index is None or not count:
        return Quality(*common)
    return Quality(*common, program.output_names[index], count, max(0.0, divergence / count), agreed / count)


def log_chances(found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """A model that ends in a softmax gives probabilities already."""
    found, expected = found.double(), expected.double()
    if expected.min() >= 0 and (expected.sum(-1) - 1).abs().max() < 1e-4:
        found, expected = found.clamp(min=1e-38).log(), expected.log()
    return found.log_softmax(-1), expected.log_softmax(-1)


def enforce(quality: Quality, target: Target) -> None:
    limit, workload = target.limits.kl, target.workload
    if limit is None or quality.kl is None or quality.kl <= limit:
        return
    cures = [f"use {_MORE_BITS[workload.weights]}"] if workload.weights != "fp32" else ["use --cache fp32"]
    if workload.activations == "int8":
        cures = ["drop --activations"]
    if workload.weights != "fp32" and workload.cache == "int8":
        cures.append("use --cache fp16")
    if workload.weights in ("int8", "int4") and not quality.calibrated:
        cures.append("calibrate on real inputs with --samples")
    raise NoPlanError(
        f"{target.place('limits.kl')}: the KL divergence from fp32 is {quality.kl:.3g} on {quality.data},"
        f" over the limit of {limit:g}, so no bundle was written; {', '.join(cures)}, or raise the limit to"
        f" {quality.kl * 1.01:.3g}"
    )


def _pairs(
    model: Model, program: Program, pipeline: Pipeline, samples: Samples
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each output's position, and a part of it from the stages and from PyTorch."""
    for case in samples.report:
        expected = [torch.from_numpy(array) for array in eager(model, case)]
        if not program.decoder:
            for position, found in enumerate(pipeline.forward(case).values()):
                yield position, torch.tensor(found), expected[position]
            continue
        (ids,) = case["ids"].tolist()
        for start in range(0, len(ids), _ROWS):
            part = ids[start : start + _ROWS]
            logits = pipeline.step(part, [Chunk(0, start, len(part), len(part))])
            yield 0, torch.tensor(logits), expected[0][0, start : start + _ROWS]
