"""Pipelined prefill: the pieces of one prompt follow each other through stages on different hosts."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from qplan.data.target import PREFILL_CHUNK
from qplan.planner.arithmetic import Arithmetic, Number

_CHUNKS = (PREFILL_CHUNK, 256, 128, 64, 32)  # of two that are as good, the first is taken
_PIECES_A_STAGE = 2  # that the runner keeps in flight


class Pipelining(NamedTuple):
    """How a plan reads the workload's prompt. It follows from the plan's sites, and not from their layers."""

    chunk: int
    pieces: float  # a short one counts for its share
    extra_passes: int  # beyond those of a prompt in whole chunks
    in_flight: int
    # Each site's share of their summed speed. No split of the layers beats one in these shares.
    speeds: tuple[tuple[str, float], ...]

    def prompt_s(self, serial_s: Number, demands_s: Iterable[Number], ops: Arithmetic) -> Number:
        """The first piece takes the whole way, and the others follow at the pace of the busiest resource.

        `serial_s` is the prompt's time if nothing overlapped, and `demands_s` are each resource's part.
        """
        busiest_s = reduce(ops.max, demands_s, serial_s / self.in_flight)
        return (serial_s + (self.pieces - 1) * busiest_s) / self.pieces

    def least_s(self, serial_s: Number, jobs: Iterable[tuple[str, Number]]) -> Number:
        """A bound on `prompt_s` that adds over stages: the busiest site takes at least any weighted mean."""
        speeds = dict(self.speeds)
        mean_s = sum(speeds[site] * seconds for site, seconds in jobs)
        return (serial_s + (self.pieces - 1) * mean_s) / self.pieces


def pipelining(prompt: int, stages: int, times_s: Mapping[str, tuple[float, float]]) -> Pipelining:
    """With the chunk that would suit an even split. Small ones fill the stages sooner, but take more passes.

    `times_s` has each site's time in the whole model: for the prompt, and for one more pass.
    """
    speeds = {site: 1 / prompt_s for site, (prompt_s, _) in sorted(times_s.items())}
    shares = tuple((site, speed / sum(speeds.values())) for site, speed in speeds.items())
    pass_share = max(pass_s / prompt_s for prompt_s, pass_s in times_s.values())

    def with_chunk(chunk: int) -> Pipelining:
        extra = math.ceil(prompt / chunk) - math.ceil(prompt / PREFILL_CHUNK)
        return Pipelining(chunk, max(1.0, prompt / chunk), extra, _PIECES_A_STAGE * stages, shares)

    def duration(each: Pipelining) -> float:
        return (1 + each.extra_passes * pass_share) * (each.pieces + len(speeds) - 1) / each.pieces

    return min(map(with_chunk, _CHUNKS), key=duration)
