"""What a slot has been given, from which its state can be rebuilt on any plan."""

from dataclasses import dataclass, field

import numpy as np

from .pipeline import Pipeline


@dataclass
class SlotInputs:
    encoder_input: np.ndarray | None = None
    tokens: list[int] = field(default_factory=list)

    def copy(self) -> "SlotInputs":
        return SlotInputs(self.encoder_input, list(self.tokens))

    def replay(self, pipeline: Pipeline, slot: int, position: int) -> None:
        """Runs whatever the pipeline's slot lacks, so that it can go on from `position`."""
        if self.encoder_input is not None and pipeline.awaits_encoder(slot):
            pipeline.encode(slot, self.encoder_input)
        held = pipeline.length(slot) if pipeline.can_resume(slot, position) else 0
        if missing := self.tokens[held : max(0, position)]:
            pipeline.prefill(slot, missing, held, sampling=[None])
