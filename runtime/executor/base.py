"""The whole model behind the engines' calls, wherever its stages run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..engines import Chunk, Engine
from ..engines.base import Arrays
from ..errors import BundleError, not_finite
from ..format.manifest import Manifest

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ..generation.sequence import TokenSequence

PREFILL, DECODE = "prefill", "decode"
ENCODE = "encode"  # an encoder-decoder's first phase, which `Executor.encode` runs
# For each chunk, the answer that will take its rows, or None if nothing will. A head on another host then
# chooses the tokens itself, and each row is a `Choice` in place of logits. A sequence takes either.
Samplers = Sequence["TokenSequence | None"] | None


def phase_of(chunks: Sequence[Chunk]) -> str:
    """Single tokens that continue their slots are decoded, and all else is prefilled."""
    return DECODE if all(chunk.count == 1 and chunk.position for chunk in chunks) else PREFILL


class Executor(ABC):
    """One thread may use it at a time.

    The `submit` calls return at once, and overlap with each other. Every other call waits for them first.
    """

    engines: list[Engine]
    routes: dict[str, list[Engine]]  # by phase

    def __init__(self, manifest: Manifest, slots: int) -> None:
        self._manifest, self.slots = manifest, slots
        self.vocabulary = manifest.decoder.vocabulary if manifest.decoder else 0

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(engine.stage.device for engine in self.engines))

    @property
    def switches(self) -> int:
        """From one plan to another, so far."""
        return 0

    @property
    def temperatures(self) -> dict[str, float]:
        """The last reading of each device that has a working sensor, in °C."""
        return {}

    def track_devices(self) -> list[str]:
        """A list that will hold every device that runs from now until the next call."""
        return self.devices

    @abstractmethod
    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays: ...

    @abstractmethod
    def submit_forward(self, inputs: Mapping[str, np.ndarray]) -> Future[Arrays]: ...

    @abstractmethod
    def step(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str | None = None, samplers: Samplers = None
    ) -> np.ndarray:
        """`ids` are the chunks' tokens end to end. Returns a row of logits for each token that they keep."""

    @abstractmethod
    def submit(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, samplers: Samplers = None
    ) -> Future[np.ndarray]:
        """As `step`. A slot's passes must not be in flight in both phases at once."""

    @abstractmethod
    def length(self, slot: int) -> int: ...

    @abstractmethod
    def fork(self, source: int, target: int) -> None: ...

    @abstractmethod
    def free(self, slot: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Lets go of any workers, so that another runner may use them."""

    def encode(self, slot: int, source: np.ndarray) -> None:
        """Empties the slot, and leaves the encoder's results with the stages that attend to them."""
        self.free(slot)
        live = {"in.source": source}
        for engine in self.routes[ENCODE]:
            results = engine.step(live)
            if not all(result.max(initial=0) < np.inf for result in results.values()):
                raise not_finite(engine.stage.place)
            live |= results
        for engine in self.routes[DECODE]:
            engine.remember(slot, live)

    def prefill(
        self,
        slot: int,
        ids: Sequence[int],
        position: int = 0,
        every_row: bool = False,
        samplers: Samplers = None,
    ) -> np.ndarray:
        """Steps through any number of tokens. Returns the logits of the last one, or of every one."""
        rows = [
            self.step(part, [chunk], PREFILL, own).copy()
            for part, chunk, own in self._pieces(slot, ids, position, every_row, samplers)
        ]
        return np.concatenate(rows) if every_row else rows[-1]

    def submit_prefill(
        self, slot: int, ids: Sequence[int], position: int = 0, samplers: Samplers = None
    ) -> list[Future[np.ndarray]]:
        """A pass for each piece of a prompt."""
        pieces = self._pieces(slot, ids, position, False, samplers)
        return [self.submit(part, [chunk], PREFILL, own) for part, chunk, own in pieces]

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self.slots:
            raise BundleError(f"there is no slot {slot}; load the bundle with more than {self.slots}")

    def _pieces(
        self, slot: int, ids: Sequence[int], position: int, every_row: bool, samplers: Samplers
    ) -> list[tuple[Sequence[int], Chunk, Samplers]]:
        assert self._manifest.decoder is not None
        size, pieces = self._manifest.decoder.prefill_chunk, []
        for start in range(0, len(ids), size):
            part, wanted = ids[start : start + size], every_row or start + size >= len(ids)
            chunk = Chunk(slot, position + start, len(part), len(part) if every_row else 1)
            pieces.append((part, chunk, samplers if wanted else [None]))
        return pieces
