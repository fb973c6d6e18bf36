"""Uses every core in a way that cannot change a result.

PyTorch shares an operator's sums among its threads, so their number changes the last bits, and through those
the quantised weights. Here each operator has one thread, and work is cut into pieces by its size alone.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")
_TILE_ROWS = 256  # of a weight
_LEAST_TILED = 2**28  # multiplications: a few milliseconds
_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextlib.contextmanager
def reproducibly() -> Iterator[None]:
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    token = _pool.set(pool if count > 1 else None)
    try:
        yield
    finally:
        _pool.reset(token)
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(count)


def in_order(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """As `map`, with at most `ahead` items under way."""
    if (pool := _pool.get()) is None:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextlib.contextmanager
def warming(remembering: Callable[[T], object], items: Iterable[T]) -> Iterator[None]:
    """Meanwhile, fills a function's memory on another thread. Its later callers meet any error."""
    pool = ThreadPoolExecutor(1)
    try:
        for item in items:
            pool.submit(remembering, item)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    small = weight.ndim != 2 or x.numel() * len(weight) < _LEAST_TILED
    if (
        small
        or x.requires_grad
        or weight.requires_grad
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return F.linear(x, weight, bias)
    result = x.new_empty(*x.shape[:-1], len(weight))

    def fill(rows: slice) -> None:
        result[..., rows] = F.linear(x, weight[rows], None if bias is None else bias[rows])

    tiles = [slice(start, start + _TILE_ROWS) for start in range(0, len(weight), _TILE_ROWS)]
    deque(in_order(fill, tiles, len(tiles)), 0)
    return result
