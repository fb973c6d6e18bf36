"""Half an hour of decoding on first-order thermal models, under the runner's own policy or a rival."""

import math
from dataclasses import dataclass

from qplan.runtime.format import manifest
from qplan.runtime.hosts.sensors import SensorReading
from qplan.runtime.supervision.governor import phi
from qplan.runtime.supervision.policy import Policy
from qplan.runtime.supervision.power import PowerLimit

# The chips throttle at the second, which their target states as max_temperature. Φ goes by the first.
MAXIMUM_C, THROTTLE_C, RESUME_C = 100.0, 85.0, 80.0
REPLAY_TOKENS = 25  # what rebuilding the cache costs, in the time of decoded tokens


@dataclass
class Chip:
    token_s: float
    busy_w: float
    tdp_w: float
    resistance_c_w: float
    time_constant_s: float
    celsius: float = 0.0


@dataclass
class Run:
    events: int = 0  # of reaching the throttle point
    peak_c: float = 0.0
    tokens_per_s: float = 0.0
    switches: int = 0
    mean_w: float = 0.0


def chips():
    """Alone and unchecked, the first would settle far above its maximum."""
    return {"gpu": Chip(0.02, 40, 60, 2.0, 60), "npu": Chip(0.05, 8, 10, 5.0, 40)}


def simulate(rule, devices, ambient_c=25.0, power_limit_w=None, seconds=1800.0, error=1.0, hosts=()):
    """`rule` is "none", "hard limit", or "governor". The first device is the main plan's.

    The chips draw `error` times their predicted watts. `hosts` gives each its meter and its share of them.
    """
    run, now, tokens, joules, readings = Run(), 0.0, 0, 0.0, {}
    for chip in devices.values():
        chip.celsius = ambient_c

    def advance(span_s, busy=None, watts=0.0):
        nonlocal now, joules
        now, joules = now + span_s, joules + span_s * watts * error
        for chip in devices.values():
            settled_c, was_c = ambient_c + chip.resistance_c_w * watts * (chip is busy), chip.celsius
            chip.celsius += (settled_c - was_c) * -math.expm1(-span_s / chip.time_constant_s)
            run.events += was_c < THROTTLE_C <= chip.celsius
            run.peak_c = max(run.peak_c, chip.celsius)

    def work(chip, count):
        """Heat divides the efficiency by Φ, and what that would take above the TDP takes time."""
        energy_j = count * chip.token_s * chip.busy_w / phi(chip.celsius / MAXIMUM_C)
        cap_w = chip.tdp_w if chip.celsius < MAXIMUM_C else chip.tdp_w / 2
        start_s, span_s = now, max(count * chip.token_s, energy_j / cap_w)
        advance(span_s, chip, energy_j / span_s)
        policy.governor.worked(start_s, now)

    def read():
        for host, (meter, share) in enumerate(hosts):
            readings[host] = meter and SensorReading(meter, share * joules, now)
        return {name: chip.celsius for name, chip in devices.items()}, {}

    contents = manifest_of(devices, power_limit_w)
    policy = Policy(contents, read, dict, lambda: now, 2.0, PowerLimit(contents.deployment, readings.copy))
    plan = policy.plans[0]
    while now < seconds:
        if rule == "governor":
            if (chosen := policy.choose(plan)[0]) is not plan:
                plan, run.switches = chosen, run.switches + 1
                work(devices[plan.name], REPLAY_TOKENS)
            if pause_s := policy.pause_s(plan):
                advance(pause_s)
                continue
        chip = devices[plan.name]
        if rule == "hard limit" and chip.celsius >= THROTTLE_C:
            while chip.celsius > RESUME_C:
                advance(0.25)
        work(chip, 1)
        tokens += 1
    run.tokens_per_s, run.mean_w = tokens / now, joules / now
    return run


def manifest_of(devices, power_limit_w):
    stages = [manifest.StageEntry(name, name, "onnx", "", None, "", [], [], [], {}) for name in devices]
    plans = [manifest.PlanEntry(name, {"forward": [name]}, chip.busy_w) for name, chip in devices.items()]
    sensed = dict.fromkeys(devices, manifest.DeviceEntry(None, "simulated", THROTTLE_C))
    deployment = manifest.Deployment({}, sensed, plans, 0.0, power_limit_w)
    return manifest.Manifest([], {}, [], None, stages, plans[0].phases, {}, deployment=deployment)
