"""What a timed run asked of its device, as JSON. With it, a measurement can be fitted without the model."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from qplan.data.profile import Layer, Profile

# The cost models of a calibration, each with its own rates, and the kind of model that each is fitted to.
FAMILY_OF = {
    "prefill": "decoders",
    "decode": "decoders",
    "forward": "encoders",
    "convolution": "convolutions",
}


def cost_model_names(profile: Profile) -> dict[str, str]:
    """By phase. Empty for a model that is like none that a calibration times."""
    if profile.encoding or any("recurrent" in layer.kinds for layer in profile.layers):
        return {}
    if profile.autoregressive:
        return {"prefill": "prefill", "decode": "decode"}
    balance = sum(each.flops.fixed * (1 if "convolution" in each.kinds else -1) for each in profile.layers)
    return {"forward": "convolution" if balance > 0 else "forward"}


def costs_record(layers: Sequence[Layer]) -> list[dict[str, Any]]:
    """Each distinct layer once, with its count."""
    keys = ("flops", "bytes", "scratch_bytes", "caches", "experts", "operators", "attention_flops")
    counts = Counter(tuple(getattr(layer, key) for key in keys) for layer in layers)
    return [
        {"count": count, **{key: _plain(part) for key, part in zip(keys, parts, strict=True)}}
        for parts, count in counts.items()
    ]


def _plain(part: Any) -> Any:
    if isinstance(part, tuple):
        return [_plain(each) for each in part]
    return dataclasses.asdict(part) if dataclasses.is_dataclass(part) and not isinstance(part, type) else part
