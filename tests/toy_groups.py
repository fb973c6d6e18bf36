"""A group whose stage is written by hand, so that the collectives can be given any sizes and any bits."""

import functools
import platform

import numpy as np

from qplan.backends.tvm.linking import link_stage
from qplan.runtime.engines.group import LocalGroup
from qplan.runtime.format.manifest import Manifest, StageEntry, Tensor

# Its weights are its rank, and then each member's width. It sums its own row of `parts`, and gathers the
# start of that row as `rows` lines.
_SOURCE = """
#include "collectives.h"
const int32_t stage_outputs = 2;
const int64_t stage_weight_bytes = 0;
int32_t run_stage(pass *p, const qplan_array *inputs, void *const *resident, int64_t slots) {
    const int64_t rank = *(const int64_t *)resident[0], *widths = inputs[1].data;
    int64_t members = inputs[0].shape[0], size = inputs[0].shape[1], rows = widths[members], total = 0;
    for (int64_t each = 0; each < members; each++) total += widths[each];
    TRY(expect(p, rank == widths[members + 1], 0, "the wish that it fail"));
    const float *own = (const float *)inputs[0].data + rank * size;
    const tensor_type row = {2, 32, 1, &size}, part = {2, 32, 2, (int64_t[]){rows, widths[rank]}};
    const tensor_type whole = {2, 32, 2, (int64_t[]){rows, rank ? widths[rank] : total}};
    void *sum, *gathered;
    TRY(take_output(p, 0, &row, &sum) || take_output(p, 1, &whole, &gathered));
    TRY(all_reduce(p, &row, own, sum) || gather(p, &part, own, gathered, members, widths));
    return give_output(p, 0, &row, sum) || give_output(p, 1, &whole, gathered);
}
"""


@functools.cache
def _built(folder):
    folder.mkdir()
    for rank in range(8):
        np.int64(rank).tofile(folder / f"{rank}.bin")
    return folder, link_stage(_SOURCE, None, platform.machine(), folder, "toy", in_group=True)


def group_of(tmp_path_factory, size, ranks=None, **options):
    """With the members of these ranks in this process, or with all."""
    folder, library = _built(tmp_path_factory.getbasetemp() / "toy-group")
    manifest = _manifest(library, size)
    here = [manifest.stages[rank].name for rank in ranks or range(size)]
    return LocalGroup(manifest, manifest.stages[0], here, folder, 1, **options)


def _manifest(library, size):
    names = [f"s{rank}" for rank in range(size)]
    inputs = [Tensor("in.parts", "float32", ["m", "n"]), Tensor("in.widths", "int64", ["k"])]
    outputs = [Tensor("out.sum", "float32", ["n"]), Tensor("out.whole", "float32", ["r", "w"])]
    options = {
        "libraries": [{"file": library, "abi": 1, "machine": platform.machine(), "cpu_flags": []}],
        "dtypes": {"inputs": ["float32", "int64"], "outputs": ["float32", "float32"]},
        "caches": [],
    }
    stages = [
        StageEntry(
            *(name, f"d{rank}", "tvm", "llvm", 1, library, inputs, outputs, []),
            options | {"weights": [{"file": f"{rank}.bin", "dtype": "int64", "shape": [1]}]},
            names,
        )
        for rank, name in enumerate(names)
    ]
    return Manifest([], {}, ["sum", "whole"], None, stages, {"forward": names[:1]}, {})


def request(size, length, seed=0, failing=-1):
    """Inputs for a pass, and the outputs that they must give. Unlike sizes make a sum's order matter."""
    chance = np.random.default_rng(seed)
    parts = (chance.normal(size=(size, length)) * 10.0 ** chance.integers(-4, 5, (size, length))).astype("f4")
    rows = int(chance.integers(1, 4))
    widths = chance.integers(0, length // rows + 1, size)
    widths[chance.integers(size)] *= chance.integers(2)
    total = parts[0]
    for part in parts[1:]:
        total = total + part
    lines = [part[: rows * width].reshape(rows, width) for part, width in zip(parts, widths, strict=True)]
    inputs = {"in.parts": parts, "in.widths": np.array([*widths, rows, failing], np.int64)}
    return inputs, {"out.sum": total, "out.whole": np.concatenate(lines, 1)}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
