"""How a sequence chooses its tokens, as plain values that can go to the host of the model's head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

Natural = Annotated[int, range(2**31)]


@dataclass(frozen=True)
class SamplingParams:
    """They are the same for all of a sequence's tokens."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    sample: Natural = 0  # its number among the samples of one seed
    prompt_tokens: Natural = 0
    max_new_tokens: Natural = 0
    logprobs: Natural | None = None
    eos_ids: tuple[int, ...] = ()
    generation_config: bool = False  # whether the model's own changes the scores


# For each chunk of a step, its sequence's parameters, or None if nothing reads its rows. A head on another
# host then chooses the tokens itself, and sends them in place of logits. None for the whole step: logits.
ChunkSampling = Sequence[SamplingParams | None] | None
