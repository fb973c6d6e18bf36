"""A mixture of experts as a stage: each engine's kernels for it, and the wide matmul of those with none."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from harness import assert_close, target_with

from qplan.backends import emission
from qplan.data.precisions import runs_every_expert
from qplan.data.stage import DOMAIN, StageGraph, dtype_of
from qplan.passes.quantise.rounding import quantise_matrix
from qplan.runtime.engines import open_engine
from qplan.runtime.format import manifest

EXPERTS, CHOICES, TOKENS, UNCHOSEN = 5, 3, 400, 3
# What a stage's matrices may be, as (precision, rotated), with the error that rounding their inputs causes.
FLOATS, HALVES, BRAIN = (("fp32", False), 1e-5), (("fp16", False), 2e-3), (("bf16", False), 2e-3)
INT8, INT4, TABLED = (("int8", False), 2e-2), (("int4", False), 2e-2), (("lut4", True), 2e-2)


def mixture(form, width, hidden, poisoned=None):
    """A gated block with biases and a residual sum, and a function that computes it in NumPy.

    The weights of the `poisoned` expert are NaN.
    """
    random, nodes, quantised, values = np.random.default_rng(0), [], {}, {}

    def constant(name, *shape):
        array = (random.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)
        if poisoned is not None:
            array.reshape(EXPERTS, -1)[poisoned] = np.nan
        stored = (
            array.ndim == 2
            and form[0] != "fp32"
            and quantise_matrix(torch.tensor(array), form[0], rotated=form[1])
        )
        values[name] = stored.widen() if stored else array
        value = ir.val(name, ir.DataType.FLOAT, shape, const_value=ir.Tensor(values[name], name=name))
        quantised.update({value: stored} if stored else {})
        return value

    def add(op_type, shape, *inputs, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        nodes.append(ir.node(op_type, inputs, attributes, domain=domain))
        (y,) = nodes[-1].outputs
        y.name, y.dtype, y.shape = f"y{len(nodes)}", ir.DataType.FLOAT, ir.Shape([1, "n", *shape])
        return y

    def experts(op_type, shape, name, columns, *inputs):
        weight, bias = (
            constant(name, EXPERTS * shape[-1], columns),
            constant(f"{name}.bias", EXPERTS * shape[-1]),
        )
        return add(f"{DOMAIN}.{op_type}", shape, inputs[0], weight, *inputs[1:], bias, experts=EXPERTS)

    x, shares = (
        ir.val(name, ir.DataType.FLOAT, [1, "n", size]) for name, size in (("x", width), ("shares", CHOICES))
    )
    chosen, inner = ir.val("chosen", ir.DataType.INT64, [1, "n", CHOICES]), [CHOICES, hidden]
    gate, up = (experts("ExpertLinear", inner, name, width, x, chosen) for name in ("gate", "up"))
    gated = add("Mul", inner, add(f"{DOMAIN}.Activation", inner, gate, kind="silu"), up)
    mixed = add("Add", [width], experts("ExpertSum", [width], "down", hidden, gated, chosen, shares), x)
    outputs = [add("Identity", [width], mixed), add("Identity", inner, gated)]
    constants = [value for node in nodes for value in node.inputs if value.const_value is not None]
    graph = ir.Graph(
        [x, chosen, shares], outputs, nodes=nodes, initializers=constants, opset_imports={"": 23, DOMAIN: 1}
    )

    def expected(x, chosen, shares):
        held = ((chosen >= 0) & (chosen < EXPERTS))[..., None]
        ids = chosen % EXPERTS

        def by(name, rows):
            every = np.einsum(
                "btjk,enk->btjen", rows, values[name].reshape(EXPERTS, -1, rows.shape[-1]), optimize=True
            )
            every += values[f"{name}.bias"].reshape(EXPERTS, -1)
            return np.where(held, np.take_along_axis(every, ids[..., None, None], 3)[:, :, :, 0], 0)

        gate, up = (by(name, x[:, :, None]) for name in ("gate", "up"))
        gated = gate / (1 + np.exp(-gate)) * up
        return (by("down", gated) * shares[..., None]).sum(2) + x, gated

    return StageGraph("mixture", graph, quantised=quantised), expected


def opened(stage, device, folder):
    sides = [
        [manifest.Tensor(value.name, dtype_of(value), []) for value in side]
        for side in (stage.graph.inputs, stage.graph.outputs)
    ]
    artifact = emission.emit(stage, device, folder, ())
    runs_on, options = device.runs_on, artifact.options
    if artifact.stand_in:
        runs_on, options = artifact.stand_in.runs_on, {**options, **artifact.stand_in.options}
    return open_engine(
        manifest.StageEntry("s", "d", device.backend, runs_on, 3, artifact.file, *sides, [], options),
        folder,
        1,
        0,
    )


def routed(width):
    """One expert gets most tokens, which is several blocks of tiles; one gets a few, and one none.

    Ids outside 0 to 4 are those of other members of a tensor-parallel group.
    """
    random = np.random.default_rng(1)
    scores = random.standard_normal((1, TOKENS, 8)) + np.array([0, 0, 3, 0, -1.5, -99, -0.5, 0])
    chosen = np.argsort(-scores)[..., :CHOICES] - 2
    chosen[0, 1] = -2, -1, 5  # none of the stage's
    x, shares = (random.standard_normal((1, TOKENS, size), np.float32) for size in (width, CHOICES))
    return {"x": x, "chosen": np.ascontiguousarray(chosen), "shares": shares}


def assert_mixes(device, folder, form, tolerance, width, hidden):
    """An engine that claims to skip experts gets NaN, in floats, for the one that no token chooses."""
    skips = form[0] == "fp32" and not runs_every_expert(device)
    stage, expected = mixture(form, width, hidden, UNCHOSEN if skips else None)
    engine, given = opened(stage, device, folder), routed(width)
    whole = [array.copy() for array in engine.step(given).values()]
    for found, due in zip(whole, expected(**given), strict=True):
        assert np.isfinite(due).all()
        assert_close(found, due, tolerance)
    for part in (slice(1), slice(1, 2), slice(2, 4), slice(4, 11), slice(11, 70)):
        found = engine.step({name: np.ascontiguousarray(array[:, part]) for name, array in given.items()})
        for own, among_all in zip(found.values(), whole, strict=True):
            if device.capabilities.batch_invariant:
                np.testing.assert_array_equal(own, among_all[:, part])
            else:
                np.testing.assert_allclose(own, among_all[:, part], atol=tolerance * np.abs(among_all).max())


@pytest.mark.parametrize(
    ("arch", "form", "sizes"),
    [
        ("x86-64-v4-amx", TABLED, (192, 64)),
        ("x86-64-v4-amx", HALVES, (64, 128)),
        ("x86-64-v3", INT4, (72, 40)),
        ("x86-64-v3", FLOATS, (21, 9)),
        ("aarch64-v8.2-dotprod", HALVES, (40, 24)),
        ("aarch64-v8.2-i8mm", TABLED, (64, 64)),
    ],
    ids=lambda each: each if isinstance(each, str) else "" if isinstance(each[0], int) else each[0][0],
)
def test_tvm_gives_a_token_the_same_bits_among_any_others(arch, form, sizes, hardware, tmp_path):
    device = target_with(hardware(d={"backend": "tvm", "arch": arch})).devices["d"]
    assert_mixes(device, tmp_path, *form, *sizes)


@pytest.mark.parametrize(
    ("name", "form"),
    [("directml", FLOATS), ("cuda", INT4), ("igpu", INT8), ("igpu", TABLED), ("tvm_cuda", INT4)],
)
def test_a_device_that_cannot_skip_experts_runs_them_all(name, form, hardware, tmp_path):
    sizes = (128, 64) if form is TABLED else (72, 40)
    assert_mixes(target_with(hardware()).devices[name], tmp_path, *form, *sizes)


@pytest.mark.parametrize("form", [FLOATS, HALVES, BRAIN, INT8, INT4, TABLED], ids=lambda form: form[0][0])
@pytest.mark.parametrize("name", ["ort", "ov"])
def test_other_engines_mix_in_every_format(name, form, hardware, tmp_path):
    sizes = (128, 64) if form is TABLED else (72, 40)
    assert_mixes(target_with(hardware()).devices[name], tmp_path, *form, *sizes)
