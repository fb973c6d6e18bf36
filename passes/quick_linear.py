"""Spares torch.export the shape inference of `linear`, which it makes by expanding the call each time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from qplan.passes import ops


class QuickLinears(TorchFunctionMode):
    """Traces a stand-in for each plainly valid call. PyTorch still judges the others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _is_plain(*args):
            return ops.traced_linear(*args)
        return func(*args, **(kwargs or {}))


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    # Subclasses, `vmap` and derivatives have rules of their own for the real operator.
    if any(type(each) is not FakeTensor or unpack_dual(each).tangent is not None for each in tensors):
        return False
    sizes = (*x.shape[-1:], *weight.shape, *(() if bias is None else bias.shape))
    return (
        all(tensor.dtype == torch.float32 and tensor.layout == torch.strided for tensor in tensors)
        and all(isinstance(size, int) for size in sizes)
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and not (torch.is_autocast_enabled("cpu") or torch.is_grad_enabled())
    )
