"""`infer` for an encoder-decoder: the logits of answers that the caller gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import BundleError
from ..format.manifest import Manifest
from ..generation.sequence import check_prompt
from ..inputs import feeds


def pairs(manifest: Manifest, arrays: Mapping[str, Any]) -> list[tuple[np.ndarray, list[int]]]:
    """Each source of the batch, checked, with its answer."""
    assert manifest.decoder
    given, name = dict(arrays), manifest.inputs[0].name
    sources, ids = (np.asarray(given.pop(key, ())) for key in (name, "decoder_input_ids"))
    padded = [not np.all(given.pop(key, 1)) for key in ("attention_mask", "decoder_attention_mask")]
    if (
        any(padded)
        or given
        or ids.ndim != 2
        or not ids.size
        or ids.dtype.kind not in "iu"
        or sources.shape[:1] != ids.shape[:1]
    ):
        raise BundleError(
            f"this model takes {name} and decoder_input_ids=int64[batch,tokens], of one batch size and"
            " without padding, and nothing else"
        )
    for row in ids.tolist():
        check_prompt(manifest.decoder, row)
    return [
        (feeds.conform(manifest, {name: source[None]})[name], row)
        for source, row in zip(sources, ids.tolist(), strict=True)
    ]
