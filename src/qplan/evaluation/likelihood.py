"""How likely the model finds a given text."""

from collections.abc import Sequence

import numpy as np

from qplan.runtime import Bundle

_ROWS = 128  # of logits at a time: a vocabulary is wide


def surprise(bundle: Bundle, ids: Sequence[int], first: int, cached: int = 0) -> float:
    """The negative log likelihood, in nats, of the tokens from `first` on. Slot 0 has the first `cached`."""
    if cached < first - 1:
        bundle.pipeline.prefill(0, ids[cached : first - 1], cached)
    total = 0.0
    for start in range(first - 1, len(ids) - 1, _ROWS):
        wanted = ids[start + 1 : start + 1 + _ROWS]
        logits = bundle.pipeline.prefill(0, ids[start : start + len(wanted)], start, every_row=True)
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(wanted)), wanted]
        total += float((np.log(np.exp(logits).sum(1, dtype=np.float64)) - chosen).sum())
    return total
