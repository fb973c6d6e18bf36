"""Streams forward passes through the stages, with several requests in flight."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from ..engines.base import Arrays
from .base import Executor


def forward_each(executor: Executor, requests: Iterable[Arrays], in_flight: int) -> Iterator[Arrays]:
    """The results in order. A request is read only when there is room for it."""
    pending: deque[Future[Arrays]] = deque()
    source = iter(requests)
    while True:
        while pending and (len(pending) >= in_flight or pending[0].done()):
            yield pending.popleft().result()
        try:
            arrays = next(source)
        except StopIteration:
            break
        except Exception:  # the requests before a bad one still get their results
            yield from (future.result() for future in pending)
            raise
        # A camera fills the same buffer again.
        pending.append(executor.submit_forward({name: array.copy() for name, array in arrays.items()}))
    while pending:
        yield pending.popleft().result()
