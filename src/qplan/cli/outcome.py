"""The few lines that `compile` and `plan` end with. A prediction is ~so, and a measurement [so]."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from qplan.data.plan import describe_grounds
from qplan.data.summary import Quality, Quantisation, Summary, Trial, Verification
from qplan.data.text import visible
from qplan.data.units import format_bytes, format_joules, format_seconds, format_watts

_NAMED = 3  # of the matrices that are kept at more bits


def describe(summary: Summary, output: Path | None) -> str:
    from qplan.report.size import describe_sample, describe_size

    precisions = [summary.workload.stored_as, *summary.workload.quantised_parts]
    lines = [f"{summary.model}: {describe_size(summary)}; {', '.join(precisions)}"]
    lines += _placement(summary)
    lines += [f"  {name} is unused: {reason}" for name, reason in summary.unused.items()]
    for device, trial in summary.trials.items():
        lines += _trial(device, trial, describe_sample(summary, trial))
    lines += _prediction(summary)
    lines += [f"note: {note}" for note in summary.remarks]
    lines += _verification(summary.verification) if summary.verification else ()
    lines += _storage(summary.quantisation) if summary.quantisation else ()
    lines += _quality(summary.quality) if summary.quality else ()
    lines += [f"from the build cache: {', '.join(summary.reused)}"] if summary.reused else ()
    if output is not None:
        lines.append(f"why this plan: qplan explain {shlex.quote(str(output))}, or its report.html")
        runner = shlex.quote(str(output / "run.py"))
        lines.append(f"wrote {output}; next: python {runner} {_next(summary, output)} --help")
    return "\n".join(map(visible, lines))


def _next(summary: Summary, bundle: Path) -> str:
    """The runner's command to begin with."""
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    if manifest["deployment"] and manifest["deployment"]["hosts"]:
        return "pack"
    if manifest["encoder"] and manifest["encoder"]["audio"]:
        return "transcribe"
    commands = {"decoder": "generate", "images": "classify", "embedding": "embed", "reranking": "rerank"}
    return next((command for section, command in commands.items() if manifest[section]), "infer")


def _placement(summary: Summary) -> Iterator[str]:
    first, *others = summary.plan.values()
    alike = all(stages == first for stages in others)
    for phase, stages in [("", first)] if alike else summary.shown_plan.items():
        for index, stage in enumerate(stages):
            start, last = stage.layers[0], stage.layers[-1]
            names = " .. ".join(dict.fromkeys(summary.layers[end].name for end in (start, last)))
            span = f"layer {start}" if start == last else f"layers {start} to {last}"
            span = "the whole model" if len(stage.layers) == len(summary.layers) else span
            label = f"{'' if index else phase:<9}" if phase else ""
            yield f"  {label}{stage.site} ({stage.backend}): {span}, {names}"


def _prediction(summary: Summary) -> Iterator[str]:
    prediction, workload = summary.prediction, summary.workload
    request = " ".join(workload.inputs or ())
    if summary.generates:
        prompt = f"{workload.prompt_tokens} prompt" if workload.reads_text else request
        request = f"{prompt} and {workload.new_tokens} new tokens"
        request += f" ({workload.image_tokens} are an image's)" if workload.image_tokens else ""
    yield f"predicted, not measured ({prediction.basis}), for {request}:"
    times = {
        "latency": "latency_s",
        "first token": "first_token_s",
        "hand-over": "handover_s",
        "per token": "per_token_s",
    }
    seconds = {label: getattr(prediction, key) for label, key in times.items()}
    parts = [f"{label} ~{format_seconds(figure)}" for label, figure in seconds.items() if figure]
    if rate := prediction.requests_per_s:
        parts.append(f"~{float(f'{rate:.3g}'):g} requests a second")
    yield f"  {', '.join(parts)}"
    yield f"  the times rest on {describe_grounds(prediction.rests_on)}"
    if interval := prediction.interval:
        ends = {label: map(format_seconds, interval[key]) for label, key in times.items() if key in interval}
        yield "  90% within: " + ", ".join(f"{label} ~{a} to ~{b}" for label, (a, b) in ends.items())
    yield (
        f"  energy ~{format_joules(prediction.energy_j)}"
        f" (~{format_joules(prediction.energy_above_idle_j)} above idle),"
        f" power ~{format_watts(prediction.power_w)}"
    )
    if len(summary.devices) > 1:
        yield "    with the idle power of every device in the target, used or not, and the links"
    yield f"  memory {_sizes(prediction.memory_bytes, '~')}"
    if draft := summary.draft:
        sizes = _sizes(draft.prediction.memory_bytes, "~")
        yield f"  and for the draft, {draft.model}: memory {sizes}"


def _verification(done: Verification) -> Iterator[str]:
    yield (
        f"verified against {done.reference} on {done.checked}:"
        f" largest error [{done.error:.1e}] of the largest value (limit {done.tolerance:.1e})"
    )
    for stage in done.stages:
        if stage.how != "itself":
            stand_in = "its twin" if stage.how == "twin" else "the same file"
            yield (
                f"  {stage.stage} is for {stage.built_for}, and {stand_in} was verified on"
                f" {stage.ran_on}; run `run.py check` on the device"
            )


def _trial(device: str, trial: Trial, extent: str) -> Iterator[str]:
    yield f"measured on {device}, over {extent} (fastest round, + to the median):"
    labels = {"prefill": "prompt", "decode": "per token", "forward": "latency"}
    for backend, figures in trial.engines.items():
        parts = [
            f"{labels[phase]} [{format_seconds(figure.seconds)} +{format_seconds(figure.noise_s)}]"
            for phase, figure in figures.phases.items()
        ]
        if "decode" in figures.phases:
            parts.append(f"request [{format_seconds(figures.request_s)}]")
        yield f"  {backend:<8}  {', '.join(parts)}"


def _sizes(sizes: Mapping[str, int], mark: str = "") -> str:
    return ", ".join(f"{name} {mark}{format_bytes(size)}" for name, size in sizes.items())


def _storage(stored: Quantisation) -> Iterator[str]:
    yield (
        f"weights: {format_bytes(stored.weight_bytes)}, from {format_bytes(stored.fp32_weight_bytes)}"
        f" ({_sizes(stored.bytes_by_precision)})"
        + (f"; {stored.bits:.2f} bits a weight" if stored.bits and stored.bits < 16 else "")
    )
    if kept := [f"{matrix.name} ({matrix.precision})" for matrix in stored.kept]:
        others = f", and {len(kept) - _NAMED} more in report.html" if len(kept) > _NAMED else ""
        yield f"  kept at more bits: {', '.join(kept[:_NAMED])}{others}"


def _quality(quality: Quality) -> Iterator[str]:
    yield f"quality against fp32 PyTorch, measured on {quality.cases} held-out cases of {quality.data}:"
    if quality.output is None:
        yield f"  relative RMS error [{quality.relative_error:.2g}]; no output is logits, so no KL"
    else:
        limit = "" if quality.kl_limit is None else f" (limit {quality.kl_limit:g})"
        yield (
            f"  KL divergence [{quality.kl:.3g}]{limit}, top-1 agreement [{quality.top1:.1%}],"
            f" over {quality.predictions} rows of `{quality.output}`"
            + ("" if "logits" in quality.output else " read as class scores")
        )
    if not quality.calibrated:
        yield "  real inputs may fare differently; give some with --samples"
