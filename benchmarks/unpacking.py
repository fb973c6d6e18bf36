"""Whether unpacking keeps decoding bound by memory: each format's bytes a second, against int8's.

int8 needs no unpacking, so a ratio of 1 means that a format's whole saving in bytes is saved in time.

    python benchmarks/unpacking.py [--arch x86-64-v3] [--threads 2]
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qplan.backends import emission
from qplan.data.formats import LOOKUP_FORMATS, STORED, WeightFormat
from qplan.data.rotation import LONGEST_RUN
from qplan.data.stage import DOMAIN, StageGraph
from qplan.data.target import Device
from qplan.data.weights import Deferred, QuantisedWeight, translated
from qplan.runtime.engines import open_engine
from qplan.runtime.engines.base import Engine
from qplan.runtime.format import manifest
from qplan.target import load_target

WIDTH, PROMPT_ROWS = 4096, 64
TARGET = "devices: {cpu: {backend: tvm, peak_flops: 1 TFLOPS, bandwidth: 1 GB/s, memory: 8 GB}}"


def chain(form: WeightFormat, count: int, device: Device, folder: Path) -> Engine:
    """A stage of `count` different rotated matrices, one after another."""
    random, levels = np.random.default_rng(0), np.array(form.levels or range(*form.limits), np.int8)

    def values() -> np.ndarray:
        drawn = np.frombuffer(random.bytes(WIDTH**2), np.uint8)
        return translated(drawn, np.resize(levels, 256)).reshape(WIDTH, WIDTH)

    def typed(value: ir.Value, name: str) -> ir.Value:
        value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(["n", WIDTH])
        return value

    scales = np.full((WIDTH, WIDTH // LONGEST_RUN), WIDTH**-0.5 / levels.std(), np.float16)
    unread = np.broadcast_to(np.float32(0), (WIDTH, WIDTH))
    x = y = typed(ir.Value(), "x")
    nodes, quantised = [], {}
    for index in range(count):
        weight = ir.val(f"w{index}", ir.DataType.FLOAT, unread.shape, const_value=ir.Tensor(unread))
        quantised[weight] = QuantisedWeight(
            form.name, Deferred(unread.shape, values), scales, LONGEST_RUN, True
        )
        nodes.append(ir.node("Linear", [y, weight], domain=DOMAIN))
        y = typed(nodes[-1].outputs[0], f"y{index}")
    graph = ir.Graph([x], [y], nodes=nodes, initializers=[*quantised], opset_imports={"": 23, DOMAIN: 1})
    artifact = emission.emit(StageGraph(form.name, graph, quantised=quantised), device, folder, ())
    sides = ([manifest.Tensor(str(value.name), "float32", [])] for value in (x, y))
    stage = manifest.StageEntry(
        "s",
        "cpu",
        device.backend,
        device.runs_on,
        device.threads,
        artifact.file,
        *sides,
        [],
        artifact.options,
    )
    return open_engine(stage, folder, 1, 0)


def seconds(engine: Engine, rows: int) -> float:
    x = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    start = time.perf_counter()
    engine.step({"x": x})
    return time.perf_counter() - start


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--arch", help="an instruction set that this machine has; default: its best")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--matrices", type=int, default=24, help="enough to be far larger than the CPU's cache"
    )
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    forms = [STORED["int8"], *LOOKUP_FORMATS.values()]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        (file := Path(folder, "target.yaml")).write_text(TARGET)
        device = replace(load_target(file).devices["cpu"], arch=given.arch, threads=given.threads)
        engines = [chain(form, given.matrices, device, Path(folder)) for form in forms]
        decode, prefill = (
            np.array([[seconds(each, rows) for each in engines] for _ in range(given.rounds + 1)])[1:]
            for rows in (1, PROMPT_ROWS)
        )
    rates = np.array([given.matrices * form.bytes(WIDTH, WIDTH, LONGEST_RUN) for form in forms]) / decode
    print("| format | decode, GB/s | its ratio to int8's | prefill speed over int8's |\n|---|---|---|---|")
    for index, form in enumerate(forms):
        ratios = (
            spread([*each]) for each in (rates[:, index] / rates[:, 0], prefill[:, 0] / prefill[:, index])
        )
        print(f"| {form.name} | {np.median(rates[:, index]) / 1e9:.1f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
