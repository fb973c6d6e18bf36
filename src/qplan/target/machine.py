"""This machine's figures. The measured ones are kept, so that repeated compiles give the same plan."""

import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from qplan.backends import BACKENDS
from qplan.data.machine import Gains, Machine, ProbedRates
from qplan.errors import QplanError
from qplan.system import cpu
from qplan.target import contention, instructions, system

_BUFFER_BYTES = 256 * 2**20  # well past the last-level cache
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# An engine may import PyTorch if it can, which takes seconds.
_PEAKS = (
    "import json, pkgutil, sys; sys.modules['torch'] = None;"
    " print(json.dumps(pkgutil.resolve_name(sys.argv[1])(int(sys.argv[2]))))"
)
BUSY = (
    "this machine was busy while it was probed, so its figures may be too low, and are not kept;"
    " run `qplan probe` when it is quiet"
)
_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Rates = tuple[_Rate, _Rate, _Rate, _Rate]  # as benchmark.py prints them


class _Measurement(BaseModel):
    rates: _Rates
    gains: tuple[_Rate, _Rate, _Rate] | None
    busy: bool = Field(default=False, exclude=True)


def identity() -> tuple[str, str, int, int]:
    """What is known without measuring: the processor, its architecture, and the usable CPUs and bytes."""
    memory_bytes = system.usable_memory_bytes() // 2**20 * 2**20
    return system.cpu_name(), platform.machine(), system.usable_cpus(), memory_bytes


def this_machine(*, refresh: bool = False) -> tuple[Machine, list[str]]:
    """The machine, and a note if its measurement is not kept."""
    name, arch, cpus, memory_bytes = identity()
    path, notes = _cache_path(f"{name}/{arch}/{cpus}"), []
    if refresh or (measured := _recall(path)) is None:
        measured = _probe(cpus, min(_BUFFER_BYTES, memory_bytes // 8))
        try:
            if measured.busy:
                notes.append(BUSY)
            else:
                _keep(path, measured)
        except OSError as error:
            notes.append(f"{path.parent}: {error.strerror}; the measurement is not kept, so plans may vary")
    flops, bytes_s, thread_flops, thread_bytes_s = (float(f"{rate:.3g}") for rate in measured.rates)
    rates = ProbedRates(flops, bytes_s), ProbedRates(thread_flops, thread_bytes_s)
    gains = Gains(*measured.gains) if measured.gains else None
    return Machine(name, arch, cpus, memory_bytes, *rates, gains, measured.busy), notes


def _probe(cpus: int, buffer_bytes: int) -> _Measurement:
    peaks, busy = _measure_peaks(cpus), not contention.falls_quiet(cpus)
    watch = contention.ContentionWatch(cpus)
    rates = _measure(cpus, buffer_bytes, busy)
    if not busy and watch.was_busy():
        rates, busy = _measure(cpus, buffer_bytes, True), True
    if not peaks:  # the target's notes then say that the other precisions' rates are assumed
        return _Measurement(rates=rates, gains=None, busy=busy)
    # NumPy's BLAS may not know a new CPU, and then leaves its widest vectors unused.
    (flops, thread_flops), amx = peaks["fp32"], instructions.AMX_GAIN if "amx_tile" in cpu.flags() else 1.0
    rates = max(rates[0], flops), rates[1], max(rates[2], thread_flops), rates[3]
    fp16, int8, int4 = (float(f"{amx * peaks[name][0] / rates[0]:.2g}") for name in ("fp16", "int8", "int4"))
    return _Measurement(rates=rates, gains=(fp16, int8, int4), busy=busy)


def _measure(cpus: int, buffer_bytes: int, busy: bool) -> _Rates:
    done = _run(str(Path(__file__).with_name("benchmark.py")), str(cpus), str(buffer_bytes), str(int(busy)))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise QplanError(f"this machine: measuring failed ({cause}); state peak_flops, bandwidth and memory")
    return TypeAdapter(_Rates).validate_json(done.stdout)


def _measure_peaks(cpus: int) -> dict[str, tuple[float, float]]:
    """By precision, on every CPU and on one. Empty where the back end's probe cannot run."""
    done = _run("-c", _PEAKS, next(spec.probe for spec in BACKENDS.values() if spec.probe), str(cpus))
    try:
        return TypeAdapter(dict[str, tuple[_Rate, _Rate]]).validate_json(done.stdout)
    except ValidationError:
        return {}


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | dict.fromkeys(_BLAS_THREADS, "1")
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def _cache_path(identity: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qplan"
    return folder / f"cpu-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def _recall(path: Path) -> _Measurement | None:
    try:
        return _Measurement.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _keep(path: Path, measured: _Measurement) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")  # another compile may be reading
    draft.write_text(measured.model_dump_json())
    draft.replace(path)
