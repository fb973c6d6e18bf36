"""Counts the instructions that qplan's and llama.cpp's matmuls run on Arm, as a Markdown table.

No Arm CPU is needed, and no time is measured: qemu-user runs each kernel an instruction at a time. A figure
is the instructions for 100 products, from the difference between two numbers of outputs. That leaves out
starting the program and rounding the input. A count ignores what each instruction costs, and memory.

llama.cpp's kernels are those that it picks for each instruction set with repacking, compiled here from its
source. This needs qemu-aarch64, and aarch64-linux-gnu-gcc with its C library.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from shell import HERE, run

from qplan.backends.tvm import emitter
from qplan.data import rotation
from qplan.data.formats import STORED
from qplan.data.stage import DOMAIN, StageGraph
from qplan.data.weights import QuantisedWeight
from qplan.target import load_target

DEPTH, OUTPUTS = 1024, (16, 48)
PHASES = {"decode": 1, "prefill": 48}  # rows
LEVELS = {
    "aarch64-v8.2-dotprod": "generic+v8_2a+dotprod+fullfp16",
    "aarch64-v8.2-i8mm": "generic+v8_2a+dotprod+fullfp16+i8mm",
}
DOTPROD, I8MM = LEVELS
# qplan's weights, its level, and llama.cpp's types with the names of their kernels.
CASES = [
    ("lut4", DOTPROD, {"Q4_0": "q4_0_4x4_q8_0", "Q4_K": "q4_K_8x4_q8_K"}),
    ("lut4", I8MM, {"Q4_0": "q4_0_4x8_q8_0", "Q4_K": "q4_K_8x8_q8_K", "IQ4_NL": "iq4_nl_4x4_q8_0"}),
    ("lut5", DOTPROD, {"Q5_K": "q5_K_8x4_q8_K"}),
    ("lut6", DOTPROD, {"Q6_K": "q6_K_8x4_q8_K"}),
    ("int8", DOTPROD, {"Q8_0": "q8_0_4x4_q8_0"}),
    ("int8", I8MM, {"Q8_0": "q8_0_4x8_q8_0"}),
    ("fp16", DOTPROD, {"F16": "f16"}),
]
WEIGHTS = [*dict.fromkeys(case[0] for case in CASES)]
ZIG = [sys.executable, "-m", "ziglang"]
FOR_ARM = ["-target", "aarch64-linux-gnu", "-O3", "-DNDEBUG", "-D_GNU_SOURCE", "-w"]


def instructions(root: Path, *command: object) -> int:
    """The emulator's two names are of its older and newer versions."""
    stepping = {**os.environ, "QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", root, "-d", "exec,nochain", "-D", "/dev/stdout"]
    log = subprocess.run([*map(str, [*emulator, *command])], env=stepping, stdout=subprocess.PIPE, check=True)
    return log.stdout.count(b"\n")


def per_100_products(root: Path, command: Callable[[int, int], list[object]]) -> list[float]:
    """By phase. `command(rows, outputs)` runs the matmul."""
    counts = (
        [instructions(root, *command(rows, outputs)) for outputs in OUTPUTS] for rows in PHASES.values()
    )
    products = (rows * DEPTH * (OUTPUTS[1] - OUTPUTS[0]) for rows in PHASES.values())
    return [100 * (many - few) / count for (few, many), count in zip(counts, products, strict=True)]


@functools.cache
def our_library(weights: str, level: str, outputs: int, folder: Path) -> Path:
    form, size, run_length = STORED[weights], (outputs, DEPTH), rotation.run_for(DEPTH)
    if form.integer:
        scales = np.ones((outputs, DEPTH // run_length), np.float16)
        stored = QuantisedWeight(form.name, np.ones(size, np.int8), scales, run_length, True)
    else:
        stored = QuantisedWeight(form.name, np.ones(size, form.float_type))
    x = ir.val("x", ir.DataType.FLOAT, ["rows", DEPTH])
    weight = ir.val("w", ir.DataType.FLOAT, size, const_value=ir.Tensor(stored.widen()))
    node = ir.node("Linear", [x, weight], domain=DOMAIN)
    node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, ir.Shape(["rows", outputs])
    stage = StageGraph("matmul", ir.Graph([x], node.outputs, nodes=[node], initializers=[weight]))
    (folder / "board.yaml").write_text(
        f"devices: {{board: {{preset: raspberry-pi-5, arch: {level}, backend: tvm}}}}"
    )
    device = load_target(folder / "board.yaml").devices["board"]
    return folder / emitter.emit(replace(stage, quantised={weight: stored}), device, folder).file


@functools.cache
def llama_program(ggml: Path, level: str, folder: Path) -> Path:
    """Only its kernels are compiled. What they never call is left undefined."""
    cpu, program = ggml / "src/ggml-cpu", folder / f"llama-{level}"
    flags = [*FOR_ARM, f"-mcpu={LEVELS[level]}", *(f"-I{x}" for x in (ggml / "include", ggml / "src", cpu))]
    sources = [cpu / "arch/arm/repack.cpp", cpu / "vec.cpp", cpu / "llamafile/sgemm.cpp"]
    objects = [folder / f"{source.stem}-{level}.o" for source in sources]
    for source, made in zip(sources, objects, strict=True):
        run(*ZIG, "c++", *flags, "-std=c++17", "-fPIC", "-fno-exceptions", "-c", source, "-o", made)
    run(*ZIG, "cc", *flags, "-fPIC", "-c", HERE / "jobs/arm_matmul_llama.c", "-o", main := folder / "main.o")
    run(
        "aarch64-linux-gnu-gcc",
        main,
        *objects,
        "-lm",
        "-rdynamic",
        "-Wl,--unresolved-symbols=ignore-all,-z,lazy",
        "-o",
        program,
    )
    return program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggml", type=Path, help="the folder ggml in llama.cpp's source")
    parser.add_argument("--root", type=Path, default=Path("/usr/aarch64-linux-gnu"), help="holds Arm's lib/")
    parser.add_argument("--weights", nargs="+", default=WEIGHTS, choices=WEIGHTS)
    options = parser.parse_args()
    print(
        "| weights | `arch` | qplan: decode | prefill | llama.cpp | decode | prefill |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), functools.partial(per_100_products, options.root)
        headers = HERE.parent / "templates/executor"
        run(
            "aarch64-linux-gnu-gcc",
            "-O2",
            f"-I{headers}",
            HERE / "jobs/arm_matmul.c",
            "-o",
            driver := folder / "ours",
        )

        def ours(weights: str, level: str, rows: int, outputs: int) -> list[object]:
            return [driver, our_library(weights, level, outputs, folder), rows, DEPTH]

        def theirs(kernel: str, level: str, rows: int, outputs: int) -> list[object]:
            name = kernel if kernel == "f16" else f"ggml_{'gemv' if rows == 1 else 'gemm'}_{kernel}"
            return [llama_program(options.ggml, level, folder), name, rows, DEPTH, outputs]

        for weights, level, peers in (case for case in CASES if case[0] in options.weights):
            own = [f"{figure:.1f}" for figure in count(functools.partial(ours, weights, level))]
            for name, kernel in peers.items():
                other = [f"{figure:.1f}" for figure in count(functools.partial(theirs, kernel, level))]
                print(f"| {' | '.join([weights, f'`{level}`', *own, name, *other])} |", flush=True)


if __name__ == "__main__":
    main()
