"""An encode pass. It runs the encoder's stages, and then visits the decoder's, which keep its results."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..engines import Engine
from ..engines.base import Arrays
from ..errors import not_finite
from ..format.phases import DECODE, ENCODE

T = TypeVar("T")
ENCODER_INPUT = "in.source"  # as the stages name it


def route_of(phases: Mapping[str, Sequence[T]], phase: str) -> list[T]:
    """The stages that a pass of this phase visits, in order."""
    return [*phases[phase], *(phases[DECODE] if phase == ENCODE else ())]


def visit(engine: Engine, slot: int, live: Arrays, is_encoder: bool) -> None:
    """One stage's part of the pass. An encoder's stage adds its results to `live`."""
    if is_encoder:
        results = engine.step(live)
        if not all(result.max(initial=0) < np.inf for result in results.values()):
            raise not_finite(engine.stage.place)
        live.update(results)
    else:
        engine.remember(slot, live)
