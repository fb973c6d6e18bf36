"""The operators by which the members of a tensor-parallel group exchange tensors.

`qplan.data.stage` describes them. They have no implementation here, since each needs the other members.
"""

import torch
from torch import Tensor

_library = torch.library.Library("qplan", "FRAGMENT")
_library.define("all_reduce(Tensor x) -> Tensor")
_library.define("collect(Tensor x, int[] widths, int rank) -> Tensor")


@torch.library.register_fake("qplan::all_reduce")
def _all_reduce(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("qplan::collect")
def _collect(x: Tensor, widths: list[int], rank: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], widths[rank] if rank else sum(widths))


all_reduce = torch.ops.qplan.all_reduce.default
collect = torch.ops.qplan.collect.default
COLLECTIVES = (all_reduce, collect)
