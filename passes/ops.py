"""The operators that qplan adds to ATen. Their code here is the reference; each back end has its own."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from qplan.passes import experts as mixture
from qplan.passes import scan

_library = torch.library.Library("qplan", "DEF")
# As a model calls it: [1, heads, tokens, size] in, [1, tokens, heads, size] out.
_library.define(
    "causal_attention(Tensor q, Tensor k, Tensor v, float scale, int? window, float? softcap,"
    " Tensor? bias=None, Tensor? sinks=None) -> Tensor"
)
# The canonical forms, described in qplan.data.stage.
_library.define(
    "cached_attention(Tensor qkv, Tensor positions, Tensor? cos, Tensor? sin, str key, int heads,"
    " int kv_heads, float scale, int? window, float? softcap, Tensor? bias=None, Tensor? sinks=None,"
    " Tensor? ahead=None) -> Tensor"
)
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor? bias, int heads, float scale) -> Tensor")
# For x[1, tokens, width], the rows that lie `lags` tokens back, or zeros: [1, tokens, lags, width].
_library.define("conv_state(Tensor x, Tensor positions, str key, int[] lags) -> Tensor")
# The recurrence of passes/scan.py. A model calls it without the last two.
_library.define(
    "linear_attention(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? beta, int heads, int key_heads,"
    " Tensor? positions=None, str key='') -> Tensor"
)
# A depthwise convolution of x[1, tokens, width] by weight[taps, width], whose last tap is the token's own.
_library.define(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor positions, str key) -> Tensor"
)
# The matmuls into and out of the experts that each token has chosen: see passes/experts.py.
_library.define("expert_linear(Tensor x, Tensor weight, Tensor? bias, Tensor chosen, int experts) -> Tensor")
_library.define(
    "expert_sum(Tensor x, Tensor weight, Tensor? bias, Tensor chosen, int experts, Tensor shares) -> Tensor"
)
# One layer of the torch function `kind`, over x[steps, batch, width]. Returns outputs and last state.
_library.define("recurrent(Tensor x, Tensor[] state, Tensor[] weights, str kind, bool biased) -> Tensor[]")
# Stands in for aten.linear while tracing, and is in no program.
_library.define("traced_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor")
_library.impl("traced_linear", F.linear, "CPU")


@torch.library.register_fake("qplan::traced_linear")
def _traced_linear(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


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


@torch.library.register_fake("qplan::conv_state")
def _conv_state(x: Tensor, positions: Tensor, key: str, lags: list[int]) -> Tensor:
    return x.new_empty(*x.shape[:2], len(lags), x.shape[2])


@torch.library.register_fake("qplan::linear_attention")
def _linear_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return v.new_empty(v.shape)


@torch.library.register_fake("qplan::causal_conv")
def _causal_conv(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("qplan::expert_linear")
def _expert_linear(x: Tensor, weight: Tensor, bias: object, chosen: Tensor, experts: int) -> Tensor:
    return x.new_empty(*chosen.shape, weight.shape[0] // experts)


@torch.library.register_fake("qplan::expert_sum")
def _expert_sum(x: Tensor, weight: Tensor, bias: object, chosen: Tensor, experts: int, *_: object) -> Tensor:
    return x.new_empty(*chosen.shape[:-1], weight.shape[0] // experts)


@torch.library.register_fake("qplan::recurrent")
def _recurrent(x: Tensor, state: list[Tensor], *_: object) -> list[Tensor]:
    directions, batch, size = state[0].shape
    return [
        x.new_empty(x.shape[0], batch, directions * size),
        *(part.new_empty(part.shape) for part in state),
    ]


def recur(x: Tensor, state: list[Tensor], weights: list[Tensor], kind: str, biased: bool) -> list[Tensor]:
    first, both_ways = state if kind == "lstm" else state[0], len(state[0]) == 2
    return list(getattr(torch, kind)(x, first, weights, biased, 1, 0.0, False, both_ways, False))


def look_back(x: Tensor, positions: Tensor, key: str, lags: list[int]) -> Tensor:
    """`conv_state` with no past: a sequence begins wherever a position is 0."""
    back = torch.tensor(lags)
    rows = x[:, (torch.arange(x.shape[1])[:, None] - back).clamp(min=0)]
    return torch.where((positions[..., None] >= back)[..., None], rows, 0)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor, key: str
) -> Tensor:
    """`causal_conv` with no past."""
    y = x * weight[-1] if bias is None else x * weight[-1] + bias
    for lag in range(1, len(weight)):
        y = y + look_back(x, positions, key, [lag])[:, :, 0] * weight[-1 - lag]
    return F.silu(y) if silu else y


def visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """Which keys each query sees, from their positions."""
    return (keys <= queries) & (keys > queries - window)


def attend_within_sequences(
    qkv: Tensor,
    positions: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    key: str,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
    stored: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Tensor:
    """`cached_attention` with no past: a sequence begins wherever a position is 0.

    `stored` is what the cache does to keys and values.
    """
    parts = qkv[0].unflatten(1, (heads + 2 * kv_heads, -1)).transpose(0, 1)
    q, k, v = parts.split([heads, kv_heads, kv_heads])
    if cos is not None and sin is not None:
        q, k = (_rotate(part, cos[positions[0]], sin[positions[0]]) for part in (q, k))
    k, v = (stored(part).repeat_interleave(heads // kv_heads, 0) for part in (k, v))
    results = []
    for start, stop in pairwise([*(positions[0] == 0).nonzero()[:, 0].tolist(), positions.shape[1]]):
        seen = visible(positions[0, start:stop, None], positions[0, start:stop], window or stop)
        if ahead is not None:
            later = positions[0, start:stop] - positions[0, start:stop, None]
            seen = seen | ((later > 0) & (later <= ahead[0, start:stop, None]))
        queries, keys, values = (part[None, :, start:stop] for part in (q, k, v))
        if softcap or bias is not None or sinks is not None:
            scores = queries @ keys.mT * scale
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            if bias is not None:
                scores = scores + bias[:, positions[0, start:stop, None] - positions[0, start:stop]]
            scores = scores.masked_fill(~seen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
            results.append(scores.softmax(-1)[..., : stop - start] @ values)
        else:
            results.append(F.scaled_dot_product_attention(queries, keys, values, seen, scale=scale))
    return torch.cat(results, 2).transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, heads: int, scale: float) -> Tensor:
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2).flatten(2)


aten = torch.ops.aten
causal_attention = torch.ops.qplan.causal_attention.default
cached_attention = torch.ops.qplan.cached_attention.default
attention = torch.ops.qplan.attention.default
conv_state = torch.ops.qplan.conv_state.default
linear_attention = torch.ops.qplan.linear_attention.default
causal_conv = torch.ops.qplan.causal_conv.default
expert_linear = torch.ops.qplan.expert_linear.default
expert_sum = torch.ops.qplan.expert_sum.default
recurrent = torch.ops.qplan.recurrent.default
traced_linear = torch.ops.qplan.traced_linear.default
EXPERTS = (expert_linear, expert_sum)
LINEAR = (aten.linear.default, *EXPERTS)  # they multiply their input's last axis by rows of a matrix
RECURRENT = (linear_attention, causal_conv)  # each updates a state of fixed size in place
STATEFUL = (cached_attention, conv_state, *RECURRENT)

# Plain functions rather than registered kernels, so that autograd sees through them.
IMPLEMENTATIONS: dict[object, Callable[..., Tensor | list[Tensor]]] = {
    cached_attention: attend_within_sequences,
    attention: attend,
    conv_state: look_back,
    linear_attention: scan.linear_attention,
    causal_conv: convolve,
    expert_linear: mixture.expert_linear,
    expert_sum: mixture.expert_sum,
    recurrent: recur,
}
# A call on weights alone is a constant, which is computed by calling its operator.
for _name, _function in {"attention": attend, "recurrent": recur}.items():
    _library.impl(_name, _function, "CPU")
