"""What serving any model needs: a bound on the work accepted, and whether the stages still run."""

import asyncio
import contextlib
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..bundle import Bundle
from ..errors import BundleError, ChangedError
from ..telemetry.energy import Energy
from .metrics import Metrics
from .requests import Refusal

_TRUSTED_S = 5.0  # how long a request that passed vouches for the stages


class Service(ABC):
    """Its methods run in the server's event loop."""

    def __init__(
        self, bundle: Bundle, name: str, capacity: int, most_body_bytes: int, energy: Energy
    ) -> None:
        self.bundle, self.name, self.capacity, self.most_body_bytes = bundle, name, capacity, most_body_bytes
        self.energy, self.metrics = energy, Metrics(bundle.pipeline, energy)
        self._arriving, self._passed_s = 0, time.monotonic()
        self._accepted, self._fault, self._probing = 0, "", asyncio.Lock()
        self.metrics.accepted.set_function(lambda: self._accepted)
        self.metrics.up.set_function(lambda: not self._fault)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"there is no model {name[:100]!r}; this server has {self.name!r}"
            raise Refusal(404, message, "model_not_found", "model")

    def check_size(self, count: int, param: str) -> None:
        if count > self.capacity:
            message = f"it asks for {count} answers, and this server takes {self.capacity}; ask for fewer"
            raise Refusal(400, message, "invalid_value", param)

    @contextlib.contextmanager
    def arrival(self) -> Iterator[None]:
        """Holds a place while a body is read and parsed, so that a flood costs no memory or tokenizing."""
        self._check_room(1)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def _check_room(self, count: int) -> None:
        if self._arriving + self._accepted + count > self.capacity:
            raise Refusal(429, "the server's queue is full; try again shortly", "rate_limit_exceeded")

    async def fault(self) -> str:
        """Why it is down, if it is.

        An odd input can fail a sound stage, and an idle one can be lost unnoticed, so a known input decides.
        """
        async with self._probing:
            if self._fault or (not self._accepted and time.monotonic() - self._passed_s > _TRUSTED_S):
                with contextlib.suppress(Refusal):
                    await self.probe()
        return self._fault

    @abstractmethod
    async def probe(self) -> None:
        """Runs a small request through every stage."""

    def _accept(self, count: int) -> None:
        self._check_room(count)
        if not self._accepted:
            self.metrics.count_energy(busy=True)
        self._accepted += count

    def _release(self, count: int) -> None:
        self._accepted -= count
        if not self._accepted:
            self.metrics.count_energy(busy=False)

    def _passed(self) -> None:
        self._fault, self._passed_s = "", time.monotonic()

    def _failed(self, error: Exception) -> Refusal:
        fault = str(error) if isinstance(error, BundleError) else f"{type(error).__name__}: {error}"
        if fault != self._fault and not isinstance(error, ChangedError):  # which ends the server, and says so
            print(f"error: {fault}", file=sys.stderr)
        self._fault = fault
        return Refusal(503, fault, "stage_failed")
