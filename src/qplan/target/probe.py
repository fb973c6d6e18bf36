"""Writes a target file for this machine."""

import itertools
import json
from collections.abc import Iterator

from qplan.backends import BACKENDS
from qplan.target import instructions
from qplan.target.devices import DEFAULT_IDLE_SHARE, DEFAULT_MAX_TEMPERATURE_C, DEFAULT_TEMPERATURE_C
from qplan.target.machine import this_machine
from qplan.target.schema import VERSION


def probe_yaml() -> str:
    """Measures afresh. The file states the figures that `load_target(None)` gives from now on.

    The rates of a busy machine are only comments, so that no plan rests on them later.
    """
    machine, notes = this_machine(refresh=True)
    level = instructions.level_here()
    peaks = instructions.probed(machine)
    origin = "measured: a matmul's inner loop" if machine.gains else "assumed: from the instruction set"
    origin += ", with an assumed gain for AMX" * bool(machine.gains and level == "x86-64-v4-amx")
    rates = {
        "peak_flops:": "by the weights' precision",
        **{
            f"  {name}: {flops / 1e9:g} GFLOP/s": "measured: matmuls" if name == "fp32" else origin
            for name, flops in peaks.items()
        },
        f"bandwidth: {machine.rates.bytes_s / 1e9:g} GB/s": "measured: streaming reads",
    }
    if machine.busy:
        rates = {f"# {figure}": origin for figure, origin in rates.items()}
        notes.append("its rates are left out, so whichever machine reads this file measures itself instead")
    figures = {
        **rates,
        f"memory: {machine.memory_bytes // 2**20} MiB": "derived: installed memory, within any cgroup limit",
        f"tdp: {machine.tdp_w:g} W": "estimate: from the number of CPUs; use the data sheet's",
        f"idle_power: {DEFAULT_IDLE_SHARE * machine.tdp_w:g} W": f"estimate: {DEFAULT_IDLE_SHARE:.0%} of tdp",
        f"temperature: {DEFAULT_TEMPERATURE_C:g} C": "estimate: a cool chip",
        f"max_temperature: {DEFAULT_MAX_TEMPERATURE_C:g} C": "estimate: use the data sheet's",
    }
    lines = [
        f"# {machine.name} ({machine.arch}), usable CPUs: {machine.cpus}. Written by `qplan probe`.",
        *(f"# {note}" for note in notes),
        f"version: {VERSION}",
        "devices:",
        "  cpu:",
        "    kind: cpu",
        f"    {'backend: auto':<28}  # or one of {', '.join(BACKENDS)}",
        f"    {f'processor: {json.dumps(machine.name)}':<28}  # on this processor, auto times each engine",
        *(f"    {figure:<28}  # {origin}" for figure, origin in figures.items()),
        *_gpu_lines(),
        "",
        "# workload: {prompt_tokens: 128, new_tokens: 64, max_context: 1024}",
        "# limits: {latency: 5 s, power: 30 W}",
    ]
    return "\n".join(lines) + "\n"


def _gpu_lines() -> Iterator[str]:
    """A device for each NVIDIA GPU. They are comments, since a plan that uses one needs other packages."""
    # The runtime imports NumPy, which would slow every command's start.
    from qplan.runtime.telemetry.nvml import Gpu, index_in_nvml
    from qplan.runtime.telemetry.sysfs import SensorError

    for cuda in itertools.count():
        try:
            index = index_in_nvml(cuda)
        except SensorError:  # there is no driver, or no further GPU
            return
        try:
            gpu = Gpu(index).figures()
        except SensorError as error:
            yield f"  # CUDA's GPU {cuda} does not tell its figures ({error}); give it a preset"
            continue
        figures = {
            "kind: gpu": "",
            "backend: onnx": f"or tvm, with runs_on: cuda:{cuda}",
            f"runs_on: CUDAExecutionProvider:{cuda}": "",
            f"peak_flops: {gpu.flops / 1e12:.3g} TFLOP/s": "derived: cores and top clock; no tensor cores",
            f"bandwidth: {gpu.bytes_s / 1e9:.0f} GB/s": "derived: bus width and top clock",
            f"memory: {gpu.memory_bytes // 2**20} MiB": "stated by the driver",
            f"tdp: {gpu.limit_w:g} W": "stated by the driver: its power limit",
            f"sensor: nvml:{index}": "",
        }
        yield f"  # {f'gpu{cuda}:':<30}  # {gpu.name}; uncomment it to use it"
        yield from (f"  #   {key:<28}  # {note}" if note else f"  #   {key}" for key, note in figures.items())
