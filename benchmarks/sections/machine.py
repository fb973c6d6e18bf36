"""This CPU's physical limits, and the versions of everything that runs on it."""

import dataclasses
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import peers
from models import Model
from options import Options
from race import EngineVariant
from report import Result, spread, table
from shell import HERE, THREADS, run

from sections import Measure


@dataclass(frozen=True)
class Limits:
    bytes_s: float
    flops: float


def limits(work: Path) -> Limits:
    return Limits(*map(float, run(_built(work / "limits")).split()))


def reading(work: Path, token_bytes: int) -> EngineVariant:
    """The bandwidth as a contestant in a race of decoding, since it drifts as they do."""
    settings = {"library": _built(work / "limits.so", "-shared", "-fPIC"), "token_bytes": token_bytes}
    return EngineVariant(
        "only reading as many bytes", [sys.executable], "reading.Reading", settings, token_bytes
    )


def _built(path: Path, *flags: str) -> Path:
    if not path.exists():
        flags += ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp")
        run("cc", *flags, HERE / "jobs/limits.c", "-o", path)
    return path


def machine(options: Options, model: Model) -> Measure:
    ours, theirs = peers.versions(Path(sys.executable)), peers.versions(peers.python(options.work))
    software = {
        "qplan's engines": ", ".join(f"{n} {ours[n]}" for n in ("onnxruntime", "openvino", "apache-tvm")),
        "llama.cpp": f"as in {peers.llama_source(options.work).name}, built for this CPU",
        "onnxruntime-genai": f"{theirs['onnxruntime-genai']}, on onnxruntime {theirs['onnxruntime']}",
        "OpenVINO GenAI": theirs["openvino-genai"],
    }

    def measure() -> Iterator[Result]:
        found = [limits(options.work) for _ in range(options.fewer_rounds(2))]
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        rows = {
            "CPU": f"{name[1] if name else 'unnamed'}, {THREADS} threads",
            "read bandwidth, GB/s": spread([item.bytes_s / 1e9 for item in found], 1),
            "fp32 peak, GFLOP/s": spread([item.flops / 1e9 for item in found], 0),
            **software,
        }
        raw = {"limits": list(map(dataclasses.asdict, found)), "software": software}
        yield Result("machine", table("The machine", ["", "measured"], rows.items()), raw)

    return measure
