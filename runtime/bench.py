"""Measures a bundle on this machine."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

from .bundle import Bundle
from .calibration import processor, results
from .engines import twin_cause
from .errors import BundleError
from .format import manifest
from .telemetry.condition import read_condition
from .telemetry.gate import signals, slowdown

_PHASES = {"prefill": "first_token_s", "decode": "per_token_s", "forward": "latency_s"}
_FIGURES = (*_PHASES.values(), "requests_per_s")


def bench(
    bundle: Bundle,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    runs: int = 3,
    batch: int | None = None,
) -> dict[str, Any]:
    """The median of `runs`, after one to warm up.

    Sizes default to the workload that the plan was made for. Rates are totals over the `batch`.
    """
    batch = batch or bundle.overlap
    devices = bundle.manifest.deployment.devices.values() if bundle.manifest.deployment else ()
    condition = read_condition(next((each.sensor for each in devices if each.host is None), None))
    if bundle.task.generates:
        figures = _bench_decoder(bundle, prompt_tokens, new_tokens, runs, batch)
    elif prompt_tokens or new_tokens:
        raise BundleError("this model does not generate text; drop --prompt-tokens and --new-tokens")
    else:
        figures = _bench_forward(bundle, runs, batch)
    result = {
        **figures,
        "batch": batch,
        "runs": runs,
        "devices": bundle.pipeline.devices,
        "switches": bundle.pipeline.switches,
        "basis": "measured",
        "condition": condition,
    }
    if result["switches"]:  # the prediction and the calibration are the main plan's
        return {**result, "predicted": None, "calibration": None}
    record = json.loads((bundle.folder / manifest.FILE).read_bytes())
    try:
        return {
            **result,
            "predicted": _predicted(bundle, record, result),
            "calibration": _fed(bundle, record, result),
        }
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise BundleError(
            f"{bundle.folder / manifest.FILE}: its prediction is damaged; copy the bundle again"
        ) from None


def describe(result: dict[str, Any]) -> Iterator[str]:
    """The lines that follow the measured rates."""
    figures = ", ".join(f"{key} {value:g}" for key, value in result["condition"].items())
    yield from [f"this machine, just before: {figures}"] * bool(figures)
    if result["switches"]:
        yield "a standby plan ran, so these are not the main plan's times"
    if predicted := result["predicted"]:
        yield f"against the prediction ({predicted['basis']}):"
        for key in (key for key in predicted if key in _FIGURES):
            line = f"  {key:<15} measured {result[key]:.4g}, predicted ~{predicted[key]:.4g}"
            if ends := predicted["interval"].get(key):
                line += f" (90%: {ends[0]:.4g} to {ends[1]:.4g})"
            yield line + (
                f"; as this machine is now, ~{predicted['now'][key]:.4g}" if predicted["now"] else ""
            )


def _fed(bundle: Bundle, record: dict[str, Any], result: dict[str, Any]) -> dict[str, Any] | None:
    """This bench as `qplan calibrate --results` takes it, if it timed one device alone."""
    entry = dict(record.get("predictor", {}).get("entry") or {})
    if not entry or result["batch"] > 1 or any(map(twin_cause, bundle.manifest.stages)):
        return None
    run = {"model": record["model"], "heads": entry.pop("heads"), "layers": entry.pop("layers")}
    if bundle.task.generates:
        run |= {key: result[key] for key in ("prompt_tokens", "new_tokens")}
        run["max_context"] = bundle.manifest.max_context
    sample = {
        "seconds": {phase: result[_PHASES[phase]] for phase in run["heads"]},
        "condition": result["condition"],
    }
    return results("bench", entries=[{**entry, "runs": [{**run, "samples": [sample]}]}])


def _in_condition(record: dict[str, Any], condition: dict[str, float]) -> dict[str, float] | None:
    """The telemetry path: each calibrated stage here takes the slowdown of `condition` for the plan's."""
    gates = [
        each for each in record.get("predictor", {}).get("gates", ()) if each["processor"] == processor()
    ]
    now: dict[str, float] = {}
    for each in gates:
        key, moved = (
            _PHASES[each["phase"]],
            signals(condition, each["baseline"], each["threads"], each["cpus"]),
        )
        added_s = each["seconds"] * (slowdown(each["gate"], moved) / each["slowdown"] - 1)
        now[key] = now.get(key, record["prediction"][key]) + added_s
    return now or None


def _predicted(bundle: Bundle, record: dict[str, Any], result: dict[str, Any]) -> dict[str, Any] | None:
    """The plan's figures for the same things, if this was the request that it was made for."""
    found = record.get("prediction")
    keys = ["latency_s"]
    if bundle.task.generates:
        decoder = bundle.decoder
        if (result["prompt_tokens"], result["new_tokens"]) != (decoder.prompt_tokens, decoder.new_tokens):
            return None
        keys = ["first_token_s", "per_token_s"]
    if result["batch"] > 1:  # its times include queueing
        keys = ["requests_per_s"]
    if result["batch"] != bundle.manifest.overlap or not isinstance(found, dict):
        return None
    if not all(isinstance(found.get(key), float) for key in keys):
        return None
    figures, now = {key: found[key] for key in keys}, _in_condition(record, result["condition"])
    return {
        "basis": found.get("basis"),
        **figures,
        "interval": {k: [float(a), float(b)] for k, (a, b) in found.get("interval", {}).items() if k in keys},
        "now": figures | now if now and result["batch"] == 1 else None,
    }


def _bench_decoder(
    bundle: Bundle, prompt_tokens: int | None, new_tokens: int | None, runs: int, batch: int
) -> dict[str, Any]:
    task, decoder = bundle.language_model, bundle.decoder
    new_tokens, asked = new_tokens or max(decoder.new_tokens, 2), prompt_tokens or decoder.prompt_tokens
    if new_tokens < 2 or task.context_for(asked) + new_tokens - 1 > decoder.max_context:
        raise BundleError(
            f"{asked} prompt tokens and {new_tokens} new ones cannot be timed;"
            f" ask for at least 2 new ones, within the bundle's context of {decoder.max_context}"
        )
    prompts, prompt_tokens = task.sample_prompts(batch, prompt_tokens)
    timed = [_time_phases(bundle, prompts, count) for count in [2, *[new_tokens] * runs]][1:]
    first, later, total = (statistics.median(seconds) for seconds in zip(*timed, strict=True))
    return {
        "prefill_tokens_per_s": batch * prompt_tokens / first,
        "decode_tokens_per_s": batch / later,
        "first_token_s": first,
        "per_token_s": later,
        "requests_per_s": batch / total,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
    }


def _time_phases(bundle: Bundle, prompts: list[Any], new_tokens: int) -> tuple[float, float, float]:
    """Until every sequence has its first token; for each further token of them all; and to the end."""
    scheduler = bundle.batch(len(prompts), draft=False)
    if (slots := bundle.pipeline.slots) < len(prompts):
        raise BundleError(f"a batch of {len(prompts)} needs as many slots, and {slots} are loaded; load more")
    options: dict[str, Any] = {"max_new_tokens": new_tokens, "ignore_eos": True, "speculation": False}
    sequences = [sequence for prompt in prompts for sequence in bundle.answers(prompt, **options)]
    scheduler.add(sequences)
    start = time.perf_counter()
    while not all(sequence.ids for sequence in sequences):
        scheduler.step()
    # Where stages overlap, the early ones have decoded meanwhile.
    prefilled, left = time.perf_counter(), sum(sequence.remaining for sequence in sequences) / len(sequences)
    while scheduler:
        scheduler.step()
    end = time.perf_counter()
    return prefilled - start, (end - prefilled) / left, end - start


def _bench_forward(bundle: Bundle, runs: int, in_flight: int) -> dict[str, Any]:
    """The latency is of a request alone."""
    arrays = bundle.network.sample_inputs()
    seconds = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        bundle.infer(arrays)
        seconds.append(time.perf_counter() - start)
    latency, first = statistics.median(seconds[1:]), next(iter(arrays.values()))
    interval = latency
    if in_flight > 1:
        # The first results find the pipeline filling, and the last find it emptying.
        stream = itertools.repeat(arrays, (runs + 2) * in_flight)
        stamps = [time.perf_counter() for _ in bundle.infer_many(stream, in_flight)][
            in_flight - 1 :: in_flight
        ]
        interval = statistics.median(b - a for a, b in itertools.pairwise(stamps[:-1])) / in_flight
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    return {
        "latency_s": latency,
        "items_per_s": (len(first) if first.ndim > 1 else 1) / interval,
        "requests_per_s": 1 / interval,
        "shapes": shapes,
    }
