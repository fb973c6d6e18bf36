"""Brings a manifest of version 1 up to version 2. No other code knows the old form.

Version 1 sealed every field of its records, so its seals are checked here, on the JSON as it was stored,
before anything is changed. Version 2 names the task, and gives each layer's state a spec of its own.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .records import CHECKED, seal_of
from .state import ConvState, CrossState, FullCache, StateSpec

Json = dict[str, Any]
# A cache's type, as each engine's options spelt it.
_CACHE_BITS = {
    **dict.fromkeys(("fp32", "f32", "float32"), 32.0),
    **dict.fromkeys(("fp16", "f16", "float16", "int16"), 16.0),
    **dict.fromkeys(("u8", "int8"), 8.5),
}


def from_version_1(old: Json) -> Json:
    """What `records.build` takes for a `Manifest`. Raises a `ValueError` if `old` is not as compiled."""
    try:
        for place, record, parts in _sealed(old):
            if record["seal"] != (found := seal_of(parts)):
                raise ValueError(
                    f"{place} is not as compiled: its seal is {found}, not {record['seal']!a:.40}"
                )
        decoding = {name for plan in _plans(old) for name in plan["phases"].get("decode", ())}
        stages = [
            {**stage, "caches": _caches(stage, old, stage["name"] in decoding), "seal": CHECKED}
            for stage in old["stages"]
        ]
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it is not as version 1 was written: {type(error).__name__} {error}") from error
    sections = {
        name: {**old[name], "seal": CHECKED} for name in ("encoder", "images", "text") if old.get(name)
    }
    task = "seq2seq" if old.get("encoder") else "causal_lm" if old["decoder"] else "forward"
    return {**old, **sections, "version": 2, "task": task, "stages": stages, "seal": CHECKED}


def _sealed(old: Json) -> Iterator[tuple[str, Json, list[Any]]]:
    """Each sealed record's place, the record, and what its seal covered."""

    def fields(record: Json, names: str) -> list[Any]:
        return [record[name] for name in names.split()]

    for index, stage in enumerate(old["stages"]):
        yield f"stages[{index}]", stage, fields(stage, "backend file inputs outputs caches options")
    for name in ("encoder", "text"):
        if record := old.get(name):
            yield name, record, [{key: item for key, item in record.items() if key != "seal"}]
    if images := old.get("images"):
        yield "images", images, fields(images, "resize size channels range mean std labels")
    axes = {
        name: {key: item for key, item in axis.items() if (key, item) != ("step", 1)}
        for name, axis in old["axes"].items()
    }
    text = old["decoder"] and fields(old["decoder"], "vocabulary max_context tokenizer chat_template")
    yield "the model", old, [old["inputs"], axes, old["outputs"], text]


def _plans(old: Json) -> list[Json]:
    return [old, *(old.get("deployment") or {}).get("plans", ())]


def _caches(stage: Json, old: Json, decodes: bool) -> list[Json]:
    """Its windows hold every token. Convolutions posed as caches, and an encoder's results had no entry."""
    specs: list[StateSpec] = []
    for index, cache in enumerate(stage["caches"]):
        if cache["lags"]:
            specs.append(ConvState.of(cache["key"], cache["width"], cache["lags"]))
        else:
            heads, size = cache["kv_heads"], cache["head_size"]
            token_bytes = round(2 * heads * size * _cache_bits(stage["options"], index) / 8)
            specs.append(FullCache(cache["key"], token_bytes, heads, size, cache["window"]))
    for tensor in stage["inputs"] if decodes and old.get("encoder") else ():
        if tensor["name"].startswith(("cut.", "in.source")) and "tokens" not in tensor["shape"]:
            longest = max((axis["high"] for axis in old["axes"].values()), default=0)  # it has one at most
            shape = tuple(dim if isinstance(dim, int) else longest for dim in tensor["shape"])
            specs.append(CrossState(tensor["name"], shape, np.dtype(tensor["dtype"]).itemsize))
    return [dataclasses.asdict(spec) for spec in specs]


def _cache_bits(options: Mapping[str, Any], index: int) -> float:
    if "caches" in options:
        return _CACHE_BITS[options["caches"][index][0][0]]
    return _CACHE_BITS[options.get("cache") or options["properties"].get("KV_CACHE_PRECISION", "f32")]
