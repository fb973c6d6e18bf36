"""This machine's figures. The measured ones are kept, so that repeated compiles give the same plan."""

import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from qplan.data.machine import Machine, Rates
from qplan.errors import QplanError
from qplan.target import system

_BUFFER_BYTES = 256 * 2**20  # well past the last-level cache
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_MEASUREMENT = TypeAdapter(tuple[_Rate, _Rate, _Rate, _Rate])  # as benchmark.py prints it
_Measurement = tuple[float, float, float, float]


def identity() -> tuple[str, str, int, int]:
    """What is known without measuring: the processor, its architecture, and the usable CPUs and bytes."""
    memory_bytes = system.usable_memory_bytes() // 2**20 * 2**20
    return system.cpu_name(), platform.machine(), system.usable_cpus(), memory_bytes


def this_machine(*, refresh: bool = False) -> tuple[Machine, list[str]]:
    """The machine, and a note if its measurement could not be kept."""
    name, arch, cpus, memory_bytes = identity()
    path, notes = _cache_path(f"{name}/{arch}/{cpus}"), []
    if refresh or (measured := _recall(path)) is None:
        measured = _measure(cpus, min(_BUFFER_BYTES, memory_bytes // 8))
        try:
            _keep(path, measured)
        except OSError as error:
            notes.append(f"{path.parent}: {error.strerror}; the measurement is not kept, so plans may vary")
    flops, bytes_s, thread_flops, thread_bytes_s = (float(f"{rate:.3g}") for rate in measured)
    return Machine(
        name, arch, cpus, memory_bytes, Rates(flops, bytes_s), Rates(thread_flops, thread_bytes_s)
    ), notes


def _measure(cpus: int, buffer_bytes: int) -> _Measurement:
    script = Path(__file__).with_name("benchmark.py")
    command = [sys.executable, "-P", str(script), str(cpus), str(buffer_bytes)]
    environment = os.environ | dict.fromkeys(_BLAS_THREADS, "1")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise QplanError(f"this machine: measuring failed ({cause}); state peak_flops, bandwidth and memory")
    return _MEASUREMENT.validate_json(done.stdout)


def _cache_path(identity: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qplan"
    return folder / f"cpu-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def _recall(path: Path) -> _Measurement | None:
    try:
        return _MEASUREMENT.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _keep(path: Path, measured: _Measurement) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")  # another compile may be reading
    draft.write_bytes(_MEASUREMENT.dump_json(measured))
    draft.replace(path)
