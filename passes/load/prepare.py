"""Undoes what training leaves on a module: wrappers, training mode, a GPU, and other float types."""

from collections.abc import Iterable

import torch
from torch import nn

from qplan.errors import QplanError

_MODAL = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


def prepare(module: nn.Module, place: str, saved: bool) -> tuple[nn.Module, tuple[str, ...]]:
    """The module in eval mode, in fp32 and on the CPU, with notes. `saved`: its mode came from a file."""
    module = unwrap(module)
    notes = converted(module.parameters())
    if saved and any(part.training and isinstance(part, _MODAL) for part in module.modules()):
        notes += ("it was saved in training mode, and runs in eval mode",)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_meta:
            raise QplanError(f"{place}: `{name}` is on the meta device, and has no values; load its weights")
    for path, part in module.named_modules():
        if type(part).__module__.startswith("torch.ao.nn.quantized"):
            raise QplanError(f"{place}: {path} is already quantised; give the original, and use --weights")
        _move_attributes(part)
    module.cpu().float()
    module.eval()  # apart, because an overridden `train` often returns nothing
    return module, notes


def unwrap(module: nn.Module) -> nn.Module:
    """Takes off DataParallel, torch.compile and weight averaging, at any depth."""
    if (inner := inside(module)) is not None:
        return unwrap(inner)
    for name, child in module.named_children():
        if (bare := unwrap(child)) is not child:
            setattr(module, name, bare)
    return module


def inside(module: nn.Module) -> nn.Module | None:
    """What it wraps, if it is such a wrapper."""
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
    return module.module if isinstance(module, wrappers) else dict(module.named_children()).get("_orig_mod")


def converted(weights: Iterable[object]) -> tuple[str, ...]:
    stored = {w.dtype for w in weights if isinstance(w, torch.Tensor) and w.is_floating_point()}
    names = sorted(str(dtype).removeprefix("torch.") for dtype in stored - {torch.float32})
    return tuple(f"weights stored as {name} are read as fp32" for name in names)


def _move_attributes(part: nn.Module) -> None:
    """Converts the tensors and devices in plain attributes, which `.cpu()` and `.float()` pass over."""
    for name, item in vars(part).items():
        if isinstance(item, torch.Tensor):
            vars(part)[name] = item.cpu().float() if item.is_floating_point() else item.cpu()
        elif isinstance(item, torch.device) or (name.endswith("device") and isinstance(item, str)):
            vars(part)[name] = type(item)("cpu")
