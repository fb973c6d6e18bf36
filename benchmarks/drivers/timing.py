"""Times every decoder alike: from the prompt's ids to the first token, and from token to token."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

UNTIMED = 2  # tokens that wake the threads and refill the CPU's caches after another contestant's turn

Tokens = list[tuple[float, int]]  # each with the time at which it came, in seconds


def decode_rate(stamps_s: list[float]) -> float | None:
    timed = len(stamps_s) - UNTIMED
    return timed / (stamps_s[-1] - stamps_s[UNTIMED - 1]) if timed > 0 else None


class Decoder:
    """Greedy generation that can be paused, so that one long prefill serves many short rounds."""

    def start(self, prompt: list[int], count: int, limit: int) -> dict[str, Any]:
        """Makes `count` tokens now, of at most `limit` in all."""
        self.open(prompt, limit)
        began = time.perf_counter()
        stamps, ids = zip(*self.take(count), strict=True)
        return {"prefill": len(prompt) / (stamps[0] - began), "decode": decode_rate(stamps), "ids": ids}

    def resume(self, count: int) -> float | None:
        return decode_rate([stamp for stamp, _ in self.take(count)])

    def open(self, prompt: list[int], limit: int) -> None:
        self._tokens = self.tokens(prompt, limit)

    def take(self, count: int) -> Tokens:
        taken = [(time.perf_counter(), token) for token in itertools.islice(self._tokens, count)]
        if len(taken) < count:
            raise RuntimeError(f"it stopped after {len(taken)} of {count} tokens")
        return taken

    def tokens(self, prompt: list[int], limit: int) -> Iterator[int]:
        raise NotImplementedError
