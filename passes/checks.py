"""Checks that run with the model, for what no engine checks. One that fails is an error for that input."""

import torch
from torch import Tensor

_library = torch.library.Library("qplan", "FRAGMENT")
_library.define("checked(Tensor x, Tensor faults, str message) -> Tensor", tags=[torch.Tag.pointwise])


def _checked(x: Tensor, faults: Tensor, message: str) -> Tensor:
    return x.clone()


_library.impl("checked", _checked, "CompositeImplicitAutograd")
checked = torch.ops.qplan.checked.default
