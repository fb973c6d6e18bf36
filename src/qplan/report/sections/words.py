"""How every section names a device, a plan and a quantity."""

import shlex
from collections.abc import Sequence

from qplan.data.groups import devices_of
from qplan.data.summary import Stage, StagesByPhase, Summary
from qplan.data.text import counted
from qplan.report.document import Code, Figure, Keyed, Piece, joined, predicted

ENERGY_INCLUDES = (
    "the idle power of every device in the target, used or not, and the links while they transfer"
)
_COLOURS = 8
_PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}


def paint(summary: Summary, name: str) -> str:
    return f"device{list(summary.devices).index(name) % _COLOURS}"


def device(summary: Summary, name: str) -> Keyed:
    return Keyed(name, paint(summary, name))


def site(summary: Summary, name: str) -> list[Piece]:
    """A device, or the members of a group."""
    return joined(([device(summary, member)] for member in devices_of(name)), " + ")


def devices(summary: Summary, stages: Sequence[Stage]) -> list[Piece]:
    *others, last = (site(summary, name) for name in dict.fromkeys(stage.site for stage in stages))
    return [*joined(others), " and ", *last] if others else [*last]


def span(start: int, stop: int) -> str:
    return f"layer {start}" if stop - start == 1 else f"layers {start}–{stop - 1}"


def prompt(summary: Summary) -> str:
    job = summary.workload
    if job.inputs and not job.reads_text:
        return f"one {job.inputs[0].partition('=')[0]}"
    return f"a prompt of {counted(job.prompt_tokens or 0, 'token')}"


def pins(plan: StagesByPhase) -> list[str]:
    """The options that ask for this plan."""

    def split(stages: Sequence[Stage]) -> str:
        counts = [f"{stage.site}:{len(stage.layers)}" for stage in stages]
        return shlex.quote(stages[0].site if len(stages) == 1 else ",".join(counts))

    if plan.get("decode") and plan["decode"][0].layers.start:  # an encoder's stages, and then its decoder's
        plan = {**plan, "prefill": plan["prefill"][: -len(plan["decode"])]}
    splits = {phase: split(stages) for phase, stages in plan.items()}
    if len(set(splits.values())) == 1:
        return [f"--split {splits.popitem()[1]}"]
    return [f"--{phase} {text}" for phase, text in splits.items()]


def options(plan: StagesByPhase) -> list[Piece]:
    return joined(([Code(pin)] for pin in pins(plan)), " ")


def decimal(value: float, unit: str = "") -> str:
    """To three figures, with an SI prefix."""
    value = float(f"{value:.3g}")
    prefix = next((prefix for prefix, size in _PREFIXES.items() if value >= size), "")
    return f"{value / _PREFIXES.get(prefix, 1):g}{' ' if unit else ''}{prefix}{unit}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def change(value: float, base: float, noun: str) -> list[str | Figure]:
    ratio = value / base
    if abs(ratio - 1) < 0.005:
        return [f"about the same {noun}"]
    if ratio >= 2:
        return [predicted(f"{decimal(ratio)}×"), f" the {noun}"]
    return [predicted(percent(abs(ratio - 1))), f" {'more' if ratio > 1 else 'less'} {noun}"]
