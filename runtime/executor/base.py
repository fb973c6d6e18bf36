"""The executor: runs any phase of the whole model, wherever its stages are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..engines import Chunk, Engine
from ..engines.base import Arrays
from ..errors import BundleError
from ..format.image_tokens import piece_end
from ..format.manifest import Manifest, StageEntry
from ..format.phases import DECODE, PREFILL
from ..sampling_params import ChunkSampling

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .hidden_states import HiddenRows


def phase_of(chunks: Sequence[Chunk]) -> str:
    """Single tokens that continue their slots are decoded, and all else is prefilled."""
    return DECODE if all(chunk.count == 1 and chunk.position for chunk in chunks) else PREFILL


class Executor(ABC):
    """Each phase has a call that waits, and one that returns a future. One thread may use it at a time.

    `forward` runs a network or a vision tower, and keeps nothing.
    `encode` starts a sequence in a slot, and `step` prefills or decodes it.
    The `submit` calls overlap with each other. Every other call waits for them first.
    """

    engines: list[Engine]
    routes: dict[str, list[Engine]]  # by phase
    replicas = 1

    def __init__(self, manifest: Manifest, slots: int) -> None:
        self._manifest, self.slots = manifest, slots
        self.rewind = manifest.rewind  # the tokens that any slot can go back; None: all
        decoder = manifest.decoder
        self.vocabulary, self.prefill_chunk = (
            (decoder.vocabulary, decoder.prefill_chunk) if decoder else (0, 0)
        )

    @property
    def stages(self) -> list[StageEntry]:
        """Those of its engines, with every member of a group."""
        return [stage for engine in self.engines for stage in self._manifest.members_of(engine.stage)]

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(stage.device for stage in self.stages))

    @property
    def pipeline_chunk(self) -> int:
        """The size of the pieces in which the current plan pipelines a prompt; 0 if it does not."""
        plans = self._manifest.deployment.plans if self._manifest.deployment else ()
        route = [engine.stage.name for engine in self.routes[PREFILL]]
        own = (plan.pipeline_chunk for plan in plans if list(plan.phases[PREFILL]) == route)
        return min(next(own, None) or 0, self.prefill_chunk)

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

    def workers(self) -> list[str]:
        """Each one that is up, with the fingerprint of its hardware."""
        return []

    def each_plan(self, only_up: bool = False) -> Iterator[tuple[str, Executor]]:
        """Every plan with no failover, for checking them, each under a name for readers. The caches are lost.

        A worker that is down or a broken sensor is an error, unless `only_up` asks for those that can run.
        """
        yield "", self

    @abstractmethod
    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays: ...

    @abstractmethod
    def submit_forward(self, inputs: Mapping[str, np.ndarray]) -> Future[Arrays]: ...

    @abstractmethod
    def encode(self, slot: int, encoder_input: np.ndarray) -> None:
        """Empties the slot, and leaves the encoder's results with the stages that attend to them."""

    @abstractmethod
    def submit_encode(self, slot: int, encoder_input: np.ndarray) -> Future[None]:
        """As `encode`. Nothing else of the slot may be in flight until it is done."""

    @abstractmethod
    def step(
        self,
        ids: Sequence[int],
        chunks: Sequence[Chunk],
        phase: str | None = None,
        sampling: ChunkSampling = None,
    ) -> np.ndarray:
        """`ids` are the chunks' tokens end to end. Returns a row of logits for each token that they keep."""

    @abstractmethod
    def submit(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling = None
    ) -> Future[np.ndarray]:
        """As `step`. A slot's passes must not be in flight in both phases at once."""

    @abstractmethod
    def length(self, slot: int) -> int: ...

    @abstractmethod
    def can_resume(self, slot: int, position: int) -> bool:
        """Whether the slot's state can go back to there. A window or a convolution forgets older tokens."""

    def resume_point(self, slot: int, position: int) -> int:
        """The most of the slot's first `position` tokens that need not be read again."""
        return position if self.can_resume(slot, position) else 0

    def hidden_rows(self, slot: int) -> HiddenRows | None:
        """The slot's hidden states, if the model has a multi-token prediction head to read them."""
        return None

    @abstractmethod
    def fork(self, source: int, target: int) -> None: ...

    @abstractmethod
    def free(self, slot: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Lets go of any workers, so that another runner may use them."""

    def prefill(
        self,
        slot: int,
        ids: Sequence[int],
        position: int = 0,
        every_row: bool = False,
        sampling: ChunkSampling = None,
    ) -> np.ndarray:
        """Steps through any number of tokens. Returns the logits of the last one, or of every one."""
        rows = [
            self.step(part, [chunk], PREFILL, own).copy()
            for part, chunk, own in self._pieces(slot, ids, position, every_row, sampling)
        ]
        return np.concatenate(rows) if every_row else rows[-1]

    def submit_last(self, ids: Sequence[int], chunk: Chunk, sampling: ChunkSampling) -> Future[np.ndarray]:
        """As `submit`, for the last piece of a prompt."""
        return self.submit(ids, [chunk], PREFILL, sampling)

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self.slots:
            raise BundleError(f"there is no slot {slot}; load the bundle with more than {self.slots}")

    def _pieces(
        self, slot: int, ids: Sequence[int], position: int, every_row: bool, sampling: ChunkSampling
    ) -> list[tuple[Sequence[int], Chunk, ChunkSampling]]:
        start, pieces = 0, []
        while start < len(ids):
            stop = min(start + self.prefill_chunk, len(ids))
            stop = piece_end(start, stop, ids[stop - 1])
            part, wanted = ids[start:stop], every_row or stop == len(ids)
            chunk = Chunk(slot, position + start, len(part), len(part) if every_row else 1)
            pieces.append((part, chunk, sampling if wanted else [None]))
            start = stop
        return pieces


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if min(ids) < 0 or max(ids) >= vocabulary:
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise BundleError(f"token id {wrong} is outside the vocabulary; ids run from 0 to {vocabulary - 1}")
