"""From a trial's timings to the engines to use. It is pure, so the same lock file gives the same choice."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

from qplan.data.summary import PhaseTime
from qplan.data.target import Backend

# A second engine doubles the memory, the bundle and the start-up, which a smaller gain does not repay.
LEAST_GAIN = 0.05  # of the request


@dataclass(frozen=True)
class EngineTiming:
    """One engine's trial, scaled to the whole model."""

    phases: Mapping[str, PhaseTime]  # the whole prompt and one decoded token, or one forward pass
    export_s: float = 0.0  # to read the prompt's cache out of this engine
    import_s: float = 0.0  # to write it into this one

    def request_s(self, decoded_tokens: int) -> float:
        return sum(
            figure.seconds * (decoded_tokens if phase == "decode" else 1)
            for phase, figure in self.phases.items()
        )


@dataclass(frozen=True)
class EngineChoice:
    backend: Backend
    prefill: Backend | None = None  # another engine, for the prompt
    handover_s: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.prefill} then {self.backend}" if self.prefill else self.backend


def ranked(timings: Mapping[Backend, EngineTiming], decoded_tokens: int) -> list[EngineChoice]:
    """Fastest for the request first: the pairs that clearly beat every single engine, then those."""
    singles = sorted(timings, key=lambda backend: (timings[backend].request_s(decoded_tokens), backend))
    pairs = []
    for first, second in permutations(singles, 2):
        if "decode" in timings[first].phases and decoded_tokens:
            best, pair = timings[singles[0]], EngineChoice(second, first, _handover_s(timings, first, second))
            gain_s, noise_s = _gain(best, timings[first], timings[second], decoded_tokens)
            net_s = gain_s - pair.handover_s
            if net_s > max(pair.handover_s + noise_s, LEAST_GAIN * best.request_s(decoded_tokens)):
                pairs.append((net_s, pair))
    return [*(pair for _, pair in sorted(pairs, key=lambda item: -item[0])), *map(EngineChoice, singles)]


def _handover_s(timings: Mapping[Backend, EngineTiming], first: Backend, second: Backend) -> float:
    return timings[first].export_s + timings[second].import_s


def _gain(
    best: EngineTiming, prefill: EngineTiming, decode: EngineTiming, decoded_tokens: int
) -> tuple[float, float]:
    """What the pair saves on `best` before its hand-over, and the noise of the figures that differ."""
    gain_s = noise_s = 0.0
    for phase, other, runs in (("prefill", prefill, 1), ("decode", decode, decoded_tokens)):
        if other is not best:
            ours, theirs = best.phases[phase], other.phases[phase]
            gain_s += runs * (ours.seconds - theirs.seconds)
            noise_s += runs * max(ours.noise_s, theirs.noise_s)
    return gain_s, noise_s
