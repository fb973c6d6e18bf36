import pytest

from qplan.system import cpu
from qplan.target import load_target, machine, system


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def measurements(monkeypatch):
    """A machine of 8 CPUs and 16 GiB, 1% faster each time that it is measured. Lists those times."""
    calls = []

    def measure(cpus, buffer_bytes, busy):
        calls.append(cpus)
        return 396e9 + 4e9 * len(calls), 30e9, 60e9, 12e9

    monkeypatch.setattr(machine, "_measure", measure)
    peaks = {"fp32": (300e9, 50e9), "fp16": (800e9, 100e9), "int8": (1200e9, 150e9), "int4": (2000e9, 250e9)}
    monkeypatch.setattr(machine, "_measure_peaks", lambda cpus: peaks)
    monkeypatch.setattr(cpu, "flags", lambda: frozenset({"sse2", "avx2"}))
    monkeypatch.setattr(system, "usable_cpus", lambda: 8)
    monkeypatch.setattr(system, "usable_memory_bytes", lambda: 16 * 2**30)
    return calls


@pytest.fixture
def load(tmp_path, monkeypatch, measurements):
    """Loads text or bytes as `edge.yaml`."""
    monkeypatch.chdir(tmp_path)

    def load(content):
        path = tmp_path / "edge.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_target(path.relative_to(tmp_path))

    return load
