"""The CPU that qplan runs on, as the probe found it."""

import platform
from dataclasses import dataclass, replace
from typing import Self


def family(arch: str | None) -> str:
    """A device's `arch` without its level, as `uname -m` prints it. With none, this machine's."""
    return arch.replace("x86-64", "x86_64").partition("-v")[0] if arch else platform.machine()


def is_native(arch: str | None) -> bool:
    """Whether a device's `arch`, at whichever level, is this machine's architecture."""
    return family(arch) == platform.machine()


@dataclass(frozen=True)
class ProbedRates:
    flops: float
    bytes_s: float


@dataclass(frozen=True)
class Gains:
    """How many times its fp32 rate a CPU multiplies weights of each other precision."""

    fp16: float = 1.0
    int8: float = 1.0
    int4: float = 1.0

    def times(self, factor: float) -> "Gains":
        return Gains(self.fp16 * factor, self.int8 * factor, self.int4 * factor)


@dataclass(frozen=True)
class Machine:
    name: str
    arch: str
    cpus: int
    memory_bytes: int
    rates: ProbedRates  # on every CPU at once
    thread_rates: ProbedRates  # on one
    gains: Gains | None = None  # None: not measured
    busy: bool = False  # other processes disturbed the probe, so its figures are never kept

    @property
    def tdp_w(self) -> float:
        """An estimate: systems seldom tell an ordinary user."""
        base_w, per_cpu_w = (2.0, 1.5) if self.arch.lower().startswith(("arm", "aarch")) else (5.0, 4.0)
        return base_w + per_cpu_w * self.cpus

    def limited_to(self, threads: int | None) -> Self:
        """The part that `threads` can use. Rates grow with each thread until the whole machine's are met."""
        if threads is None or threads >= self.cpus:
            return self
        one, whole = self.thread_rates, self.rates
        rates = ProbedRates(min(whole.flops, threads * one.flops), min(whole.bytes_s, threads * one.bytes_s))
        return replace(self, cpus=threads, rates=rates)
