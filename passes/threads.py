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

T = TypeVar("T")
R = TypeVar("R")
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
