"""The operators that qplan adds to ATen. They have shapes only: each back end has its own fastest form."""

import torch
from torch import Tensor

_library = torch.library.Library("qplan", "DEF")
# As a model calls it: [1, heads, tokens, size] in, [1, tokens, heads, size] out.
_library.define(
    "causal_attention(Tensor q, Tensor k, Tensor v, float scale, int? window, float? softcap) -> Tensor"
)
# The canonical forms, described in qplan.data.stage.
_library.define(
    "cached_attention(Tensor qkv, Tensor positions, Tensor? cos, Tensor? sin, str key, int heads,"
    " int kv_heads,"
    " float scale, int? window, float? softcap) -> Tensor"
)
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor? bias, int heads, float scale) -> Tensor")


@torch.library.register_fake("qplan::causal_attention")
def _causal_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@torch.library.register_fake("qplan::cached_attention")
def _cached_attention(
    qkv: Tensor, positions: Tensor, cos: object, sin: object, key: str, heads: int, kv_heads: int, *_: object
) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // (heads + 2 * kv_heads) * heads)


@torch.library.register_fake("qplan::attention")
def _attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


aten = torch.ops.aten
causal_attention = torch.ops.qplan.causal_attention.default
cached_attention = torch.ops.qplan.cached_attention.default
attention = torch.ops.qplan.attention.default
