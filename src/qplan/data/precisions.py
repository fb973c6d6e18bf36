"""The precisions that an engine holds in memory on a device, which may be wider than those asked for."""

from dataclasses import dataclass

from qplan.data.target import Device, Precision, Workload


@dataclass(frozen=True)
class Held:
    weights: Precision
    cache: Precision
    notes: tuple[str, ...] = ()  # what the engine lacks, and the alternative


def held(device: Device, workload: Workload) -> Held:
    """Unless the workload states one, the cache is fp32 beside fp32 weights and fp16 beside any others."""
    return Held(workload.weights, workload.cache or ("fp32" if workload.weights == "fp32" else "fp16"))
