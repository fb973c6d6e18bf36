"""The predictor's telemetry path, and the gate that joins it to the static one.

It is in the runtime because `run.py bench` applies it on the device. The compiler uses this same copy.
"""

import math
from collections.abc import Mapping

Figures = Mapping[str, float]
SIGNALS = ("crowding", "load", "clock", "memory_used", "temperature", "battery")
_MOST_EXPONENT = 7.0  # a thousandfold


def signals(condition: Figures, baseline: Figures, threads: int, cpus: int) -> dict[str, float]:
    """How far `condition` is from the one that the static rates were measured in.

    What only one of the two tells has not moved, but no `battery` means mains power.
    """
    keys = condition.keys() & baseline.keys() | {"battery"} if condition else set()
    now, then = (_levels({k: c[k] for k in keys if k in c}, threads, cpus) for c in (condition, baseline))
    return {name: now[name] - then[name] for name in SIGNALS}


def distance(moved: Figures) -> float:
    return sum(abs(value) for value in moved.values())


def slowdown(gate: Figures, moved: Figures) -> float:
    """The factor on the static path's time. `gate` has a weight for each signal, a `bias` and a `slope`."""
    dynamic = sum(gate[name] * moved[name] for name in SIGNALS)
    opening = (1 + math.tanh((gate["bias"] + gate["slope"] * distance(moved)) / 2)) / 2  # the logistic curve
    return math.exp(max(-_MOST_EXPONENT, min(_MOST_EXPONENT, opening * dynamic)))


def _levels(condition: Figures, threads: int, cpus: int) -> dict[str, float]:
    """Each is 0 on a machine at ease, and about 1 on one that is hard pressed."""
    load = condition.get("load", 0.0)
    return {
        "crowding": math.log(max(1.0, (threads + load) / cpus)),  # a fair scheduler's slowdown
        "load": min(1.0, load / cpus),
        "clock": -math.log(max(0.01, condition.get("clock", 1.0))),
        "memory_used": condition.get("memory_used", 0.0) ** 3,
        "temperature": max(0.0, condition.get("temperature", 0.0) - 60) / 40,
        "battery": 1 - condition["battery"] / 2 if "battery" in condition else 0.0,
    }
