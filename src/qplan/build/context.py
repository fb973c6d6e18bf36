"""Chooses a decoder's context where the target states none: the model's own, up to 8192, as memory allows.

The model is traced once, at the longest. What was proved for that holds for any shorter context.
"""

from collections import Counter
from dataclasses import replace

from qplan.build.autotune.selection import select_plan
from qplan.build.autotune.tuner import Autotuner
from qplan.build.planning import Planned, Traced, decide
from qplan.data.inputs import Axis, axes_of
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.passes import decoder
from qplan.passes.model import is_pretrained_model
from qplan.passes.tasks import CausalLM, Task
from qplan.planner.cost.memory import MemoryModel
from qplan.runtime.format.phases import ENCODE

LONGEST = 8192
_STEP = 2048
_FULLEST = 0.9  # of any memory; quantising may yet keep some matrices wider than planned
_SLOWEST = 1.05  # times the latency at the least context; a cache must not push layers to a slower device


def longest(models: list[Task], stated: Target, least: int) -> int:
    """The context to trace a model and its draft at. `least` is the one that their task has settled on."""
    if stated.workload.max_context or any(device.static_shapes for device in stated.devices.values()):
        return least
    # A hand-written model's mask is checked whole, which takes time by the square of the context.
    own = [
        each.max_positions or least
        if isinstance(each, CausalLM) and ENCODE not in each.phases and is_pretrained_model(each.module)
        else least
        for each in models
    ]
    return max(least, min(LONGEST, *own))


def settle(traced: Traced, target: Target) -> tuple[Traced, Target]:
    """At the longest context that memory allows, from the traced one down to the target's, with a note."""
    most, least = traced.program.max_context, target.workload.max_context or 0
    if most <= least:
        return traced, target
    usual = _plan(traced, target, least)
    contexts = [most, *range((most - 1) // _STEP * _STEP, least, -_STEP)]
    chosen = next((each for each in contexts if usual and _is_affordable(traced, usual, each)), least)
    assert isinstance(traced.model, CausalLM)
    why = "since a longer one is predicted to leave too little memory"
    if chosen == traced.model.max_positions:
        why = "the model's own"
    elif chosen == most:
        why = "the longest default" if most == LONGEST else "the draft's own"
    return _at(traced, chosen), noted(target.with_context(chosen), why)


def noted(target: Target, why: str) -> Target:
    note = f"workload.max_context: assumed {target.workload.max_context}, {why}"
    return replace(target, notes=(*target.notes, note))


def _at(traced: Traced, context: int) -> Traced:
    """Tables by position keep their later rows, which nothing reads."""
    program = traced.program
    if context != program.max_context:
        axes = axes_of(decoder.inputs_of(context))
        inputs = tuple(
            replace(x, shape=tuple(axes[d.name] if isinstance(d, Axis) else d for d in x.shape))
            for x in program.inputs
        )
        program = replace(program, inputs=inputs, max_context=context)
    return replace(traced, program=program, draft=traced.draft and _at(traced.draft, context))


def _plan(traced: Traced, target: Target, context: int) -> Planned | None:
    """Without the lock file, so that timing the engines cannot change the context of the next compile."""
    try:
        return select_plan(
            Autotuner(_at(traced, context), target.with_context(context), None), provisional=True
        )
    except QplanError:  # planning proper explains it
        return None


def _is_affordable(traced: Traced, usual: Planned, context: int) -> bool:
    """On the engines of the `usual` plan."""
    try:
        planned = decide(_at(traced, context), usual.target.with_context(context))
    except QplanError:
        return False
    held: Counter[str] = Counter()
    for each in planned.with_draft:
        held.update(each.decision.prediction.memory_bytes)
    usage = MemoryModel(planned.costs, planned.target, context).usage({**held})
    roomy = all(used <= _FULLEST * budget.capacity_bytes for budget, used in usage.items())
    return roomy and planned.decision.prediction.latency_s <= _SLOWEST * usual.decision.prediction.latency_s
