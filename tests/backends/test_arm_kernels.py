"""Arm's own instructions, under qemu-user, against the twin that a compile verifies."""

import json
import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import pytest
from harness import ROOT, assert_close
from tvm_stages import opened

from qplan.backends.tvm.isa import ISAS
from qplan.data.formats import STORED
from qplan.data.stage import DOMAIN, StageGraph
from qplan.data.weights import QuantisedWeight

ARM = ROOT / ".venv/aarch64"
OBJDUMP = "aarch64-linux-gnu-objdump"
OUTPUTS, DEPTH, RUN = 21, 256, 128
HEIGHTS = (20, 17, 2, 1)  # tiles of 6 and 2; of 6, 4 and 1; and those that need no copy
ON_THE_DEVICE = """
import json, sys
from pathlib import Path
import numpy as np
from runtime.engines import open_engine
from runtime.engines.tvm_library import cpu_mismatch
from runtime.format.manifest import StageEntry, Tensor

file, options, best, heights = json.loads(sys.argv[1])
sides = [Tensor("x", "", [])], [Tensor(str(n), "", []) for n in range(len(options["dtypes"]["outputs"]))]
stage = StageEntry("s", "d", "tvm", "llvm", 2, file, *sides, [], options)
engine, x = open_engine(stage, Path(), 1, 0), np.load("x.npy")
np.savez("y.npz", *(np.stack([*engine.step({"x": x[:rows]}).values()]) for rows in heights))
print(cpu_mismatch({"machine": "aarch64", "cpu_flags": best}))
"""


def stage_of(weights):
    x = ir.val("x", ir.DataType.FLOAT, ["n", DEPTH])
    quantised = {
        ir.val(w.precision, ir.DataType.FLOAT, w.shape, const_value=ir.Tensor(w.widen())): w for w in weights
    }
    nodes = [ir.node("Linear", [x, weight], domain=DOMAIN) for weight in quantised]
    for node in nodes:
        node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, ir.Shape(["n", OUTPUTS])
    graph = ir.Graph([x], [node.outputs[0] for node in nodes], nodes=nodes, initializers=[*quantised])
    return StageGraph("products", graph, quantised=quantised)


def random_weight(name, random):
    if not (form := STORED[name]).integer:
        return QuantisedWeight(name, random.standard_normal((OUTPUTS, DEPTH)).astype(form.float_type))
    quants = random.choice(form.levels or range(form.limits[0], form.limits[1] + 1), (OUTPUTS, DEPTH)).astype(
        np.int8
    )
    scales = random.standard_normal((OUTPUTS, DEPTH // RUN)).astype(np.float16)
    return QuantisedWeight(name, quants, scales, RUN, rotated=True)


@pytest.mark.skipif(not (ARM / "proc/cpuinfo").exists(), reason="run scripts/setup-arm")
@pytest.mark.skipif(not shutil.which(OBJDUMP), reason="install binutils-aarch64-linux-gnu")
@pytest.mark.parametrize(
    ("level", "cpu", "formats", "instruction"),
    [
        ("aarch64-v8.2-i8mm", "max,sve=off,pauth-impdef=on", ("lut4", "lut5", "lut6"), "smmla"),
        ("aarch64-v8.2-dotprod", "cortex-a76", ("int8", "bf16"), ".8h"),
    ],
)
def test_a_level_gives_its_twins_results_at_every_height(level, cpu, formats, instruction, tmp_path):
    random = np.random.default_rng(0)
    artifact, twin = opened(stage_of([random_weight(name, random) for name in formats]), tmp_path, arch=level)
    np.save(tmp_path / "x.npy", x := random.standard_normal((max(HEIGHTS), DEPTH), np.float32))
    best = next(isa for isa in ISAS if isa.machine == "aarch64")
    given = json.dumps([artifact.file, artifact.options, best.flags, HEIGHTS])
    emulator = ["qemu-aarch64", "-cpu", cpu, "-L", ARM, "-E", f"PYTHONPATH={ROOT}", ARM / "usr/bin/python3"]
    done = subprocess.run(
        [*emulator, "-c", ON_THE_DEVICE, given], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert ("i8mm" in done.stdout) == (level != best.name)

    whole, *parts = np.load(tmp_path / "y.npz").values()
    for part in parts:
        np.testing.assert_array_equal(part, whole[:, : part.shape[1]])
    for name, found, expected in zip(formats, whole, twin.step({"x": x}).values(), strict=True):
        # The twin rounds an fp16 sum twice, and so now and then the other way.
        assert_close(found, expected, 1e-6 if STORED[name].integer else 5e-4)
        assert np.median(np.abs(found - expected)) <= 1e-6 * np.abs(expected).max()
    code = subprocess.check_output([OBJDUMP, "-d", tmp_path / artifact.file], text=True)
    assert instruction in code
