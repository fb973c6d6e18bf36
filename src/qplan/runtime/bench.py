"""Measures a bundle on this machine."""

import statistics
import time
from typing import Any

import numpy as np

from . import inputs
from .bundle import Bundle
from .errors import BundleError


def bench(
    bundle: Bundle,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    runs: int = 3,
    batch: int = 1,
) -> dict[str, Any]:
    """The median of `runs`, after one to warm up.

    Sizes default to the workload that the plan was made for. Rates are totals over the `batch`.
    """
    if bundle.manifest.decoder:
        figures = _bench_decoder(bundle, prompt_tokens, new_tokens, runs, batch)
    elif prompt_tokens or new_tokens or batch > 1:
        raise BundleError("this model does not generate text; drop --prompt-tokens, --new-tokens and --batch")
    else:
        figures = _bench_forward(bundle, runs)
    return {**figures, "runs": runs, "devices": bundle.pipeline.devices, "basis": "measured"}


def _bench_decoder(
    bundle: Bundle, prompt_tokens: int | None, new_tokens: int | None, runs: int, batch: int
) -> dict[str, Any]:
    decoder = bundle.decoder
    prompt_tokens, new_tokens = (
        prompt_tokens or decoder.prompt_tokens,
        new_tokens or max(decoder.new_tokens, 2),
    )
    if new_tokens < 2 or prompt_tokens + new_tokens - 1 > decoder.max_context:
        raise BundleError(
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones cannot be timed;"
            f" ask for at least 2 new ones, within the bundle's context of {decoder.max_context}"
        )
    prompts = np.random.default_rng(0).integers(0, decoder.vocabulary, (batch, prompt_tokens)).tolist()
    results = [_time_phases(bundle, prompts, count) for count in [2, *[new_tokens] * runs]][1:]
    first, later = (statistics.median(seconds) for seconds in zip(*results, strict=True))
    return {
        "prefill_tokens_per_s": batch * prompt_tokens / first,
        "decode_tokens_per_s": batch / later,
        "first_token_s": first,
        "per_token_s": later,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "batch": batch,
    }


def _time_phases(bundle: Bundle, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """Until every sequence has its first token, and then for each further token of them all."""
    batch = bundle.batch(len(prompts), draft=False)
    if (slots := bundle.pipeline.slots) < len(prompts):
        raise BundleError(f"a batch of {len(prompts)} needs as many slots, and {slots} are loaded; load more")
    for prompt in prompts:
        batch.add(bundle.answers(prompt, max_new_tokens=new_tokens, ignore_eos=True, speculation=False))
    start = time.perf_counter()
    for _ in prompts:
        batch.step()
    prefilled = time.perf_counter()
    while batch:
        batch.step()
    return prefilled - start, (time.perf_counter() - prefilled) / (new_tokens - 1)


def _bench_forward(bundle: Bundle, runs: int) -> dict[str, Any]:
    arrays = inputs.sample(bundle.manifest, inputs.typical_sizes(bundle.manifest))
    seconds = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        bundle.infer(arrays)
        seconds.append(time.perf_counter() - start)
    latency, first = statistics.median(seconds[1:]), next(iter(arrays.values()))
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    return {
        "latency_s": latency,
        "items_per_s": (len(first) if first.ndim > 1 else 1) / latency,
        "shapes": shapes,
    }
