"""The reference for linear attention: the recurrence that gated delta nets, Mamba-2 and Mamba share.

Each head has a state S[key size, value size], which starts as zeros. For each token:

    S = exp(decay) * S                            one decay for the head, or one for each row of S
    u = v, or beta * (v - k @ S) with a beta      the delta rule
    S = S + outer(k, u)
    y = q @ S

Neighbouring heads may share their queries and keys.
"""

from itertools import pairwise

import torch
from torch import Tensor

# Tokens that are solved at once. With a decay for each row, a pair of tokens costs a whole key.
_CHUNK, _CHUNK_BY_ROW = 64, 4


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    heads: int,
    key_heads: int,
    positions: Tensor,
    key: str = "",
) -> Tensor:
    """With no past: a sequence begins wherever a position is 0. Each tensor is [1, tokens, heads * size]."""

    def by_head(x: Tensor, count: int) -> Tensor:
        return x[0].unflatten(1, (count, -1)).transpose(0, 1)

    q, k = (by_head(x, key_heads).repeat_interleave(heads // key_heads, 0) for x in (q, k))
    parts = [q, k, *(by_head(x, heads) for x in (v, decay, beta) if x is not None)]
    size, results = _CHUNK if decay.shape[2] == heads else _CHUNK_BY_ROW, []
    for start, stop in pairwise([*(positions[0] == 0).nonzero()[:, 0].tolist(), positions.shape[1]]):
        state = q.new_zeros(heads, q.shape[2], v.shape[2] // heads)
        for chunk in zip(*(part[:, start:stop].split(size, 1) for part in parts), strict=True):
            y, state = _scan_chunk(state, *chunk)
            results.append(y)
    return torch.cat(results, 1).transpose(0, 1).flatten(1)[None]


def _scan_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, given as [heads, tokens, size], and the state after them."""
    total = decay.double().cumsum(1)  # its differences are small beside it
    later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
    between = (total[:, :, None] - total[:, None]).to(q.dtype).masked_fill(later[..., None], -torch.inf).exp()
    since_start = total.to(q.dtype).exp()

    def with_earlier_keys(x: Tensor) -> Tensor:
        if decay.shape[2] == 1:
            return (x @ k.mT) * between[..., 0]
        return (x[:, :, None] * k[:, None] * between).sum(3)

    if beta is not None:
        unexplained = beta * (v - (k * since_start) @ state)
        v = torch.linalg.solve_triangular(
            beta * with_earlier_keys(k), unexplained, upper=False, unitriangular=True
        )
    y = (q * since_start) @ state + with_earlier_keys(q) @ v
    return y, since_start[:, -1, :, None] * state + (k * between[:, -1]).mT @ v
