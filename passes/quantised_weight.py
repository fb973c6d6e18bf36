"""A quantised matrix as the float32 weight that it stands for, dequantised a few rows at a time."""

import dataclasses

import torch
from torch import Tensor

from qplan.data import rotation
from qplan.data.weights import QuantisedWeight
from qplan.passes.lazy import LazyWeight
from qplan.passes.matmul import matmul


def dequantised(quantised: QuantisedWeight) -> LazyWeight:
    return LazyWeight(quantised.shape, lambda: _Rows(quantised))


def rotate(x: Tensor, back: bool = False) -> Tensor:
    """Each block of the last axis."""
    matrix = torch.from_numpy(rotation.matrix())
    return matmul(x.reshape(-1, rotation.BLOCK), matrix if back else matrix.T).reshape(x.shape)


class _Rows:
    def __init__(self, quantised: QuantisedWeight) -> None:
        self._narrow, self._codes = quantised, quantised.quants

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, rows: slice) -> Tensor:
        quantised = self._narrow
        if quantised.scales is None:
            return torch.from_numpy(self._codes[rows])
        part = dataclasses.replace(
            quantised, values=self._codes[rows], scales=quantised.scales[rows], rotated=False
        )
        found = torch.from_numpy(part.widen())
        return rotate(found, back=True) if quantised.rotated else found
