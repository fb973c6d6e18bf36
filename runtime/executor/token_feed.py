"""Gathers what the tokens of a pass carry, such as an image's features, into the inputs that stages take."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays, optional_inputs
from ..errors import BundleError
from ..format.manifest import StageEntry
from ..format.token_inputs import FedToken, token_inputs


class TokenFeed:
    """Remembers where each slot has such tokens, since multimodal rope shifts all the text after an image."""

    def __init__(self, stages: Iterable[StageEntry], slots: int) -> None:
        self._shapes = {
            x.name.removeprefix("in."): x.shape for stage in stages for x in optional_inputs(stage)
        }
        self._shifts: list[list[tuple[int, int]]] = [[] for _ in range(slots)]  # each from a position on

    def inputs(self, ids: Sequence[int], chunks: Sequence[Chunk]) -> Arrays:
        """Nothing for a pass of plain text, for which each engine makes its own."""
        if not self._shapes:
            return {}
        given, parts, plain = iter(ids), [], True
        for chunk in chunks:
            own, shifts = [*islice(given, chunk.count)], self._shifts[chunk.slot]
            while shifts and shifts[-1][0] >= chunk.position:
                shifts.pop()
            parts.append((own, chunk.position, shift := shifts[-1][1] if shifts else 0))
            fed = [
                (at, token.shift)
                for at, token in enumerate(own, chunk.position)
                if isinstance(token, FedToken)
            ]
            for at, later in fed:
                shifts += [(at, later)] * (not shifts or shifts[-1][1] != later)
            plain = plain and not (fed or shift)
        if plain:
            return {}
        each = [token_inputs(self._shapes, *part) for part in parts]
        return {f"in.{name}": np.concatenate([own[name] for own in each], 1) for name in self._shapes}

    def fork(self, source: int, target: int) -> None:
        self._shifts[target] = list(self._shifts[source])

    def free(self, slot: int) -> None:
        self._shifts[slot] = []

    def check_exportable(self, slot: int) -> None:
        if self._shifts[slot]:
            raise BundleError(f"slot {slot} holds more than token ids, such as an image, so it has no export")
