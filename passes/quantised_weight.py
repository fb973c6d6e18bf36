"""A quantised matrix as the float32 weight that it stands for, dequantised a few rows at a time."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from qplan.data import rotation
from qplan.data.formats import WeightFormat
from qplan.data.weights import QuantisedWeight
from qplan.passes.lazy import LazyWeight, as_stored
from qplan.passes.matmul import matmul


def dequantised(quantised: QuantisedWeight) -> LazyWeight:
    return LazyWeight(quantised.shape, lambda: _Rows(quantised))


def as_floats(matrix: Tensor, form: WeightFormat) -> np.ndarray:
    """Rounded to a format of 16-bit floats. It crosses as bits, since PyTorch hands NumPy only float16."""
    return (
        as_stored(matrix).to(getattr(torch, form.float_type)).view(torch.int16).numpy().view(form.float_type)
    )


def rotate(x: Tensor, back: bool = False) -> Tensor:
    """Each block of the last axis."""
    matrix = torch.from_numpy(rotation.matrix())
    return matmul(x.reshape(-1, rotation.BLOCK), matrix if back else matrix.T).reshape(x.shape)


class _Rows:
    def __init__(self, quantised: QuantisedWeight) -> None:
        self._quantised, self._quants = quantised, quantised.quants

    def __len__(self) -> int:
        return len(self._quants)

    def __getitem__(self, rows: slice) -> Tensor:
        quantised = self._quantised
        if quantised.scales is None:
            return torch.from_numpy(self._quants[rows].view(np.int16)).view(
                getattr(torch, quantised.format.float_type)
            )
        part = dataclasses.replace(
            quantised, values=self._quants[rows], scales=quantised.scales[rows], rotated=False
        )
        found = torch.from_numpy(part.widen())
        return rotate(found, back=True) if quantised.rotated else found
