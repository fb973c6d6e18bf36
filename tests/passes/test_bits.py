"""A mean number of bits: the lookup tables, how the bytes are shared out, and what plans and bundles say."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import zoo
from harness import ZOO, qplan, refusal, source
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qplan.api.arguments import target_with as with_options
from qplan.build import planning
from qplan.compiler import compile_model, plan_model
from qplan.data.formats import LOOKUP_FORMATS, STORED
from qplan.data.inputs import parse_inputs
from qplan.data.request import Options
from qplan.data.target import Workload
from qplan.data.weights import compact, from_compact
from qplan.errors import NoRoomError, QplanError
from qplan.passes import quantise as quantiser
from qplan.passes.canonical import canonicalise
from qplan.passes.interpret import interpret
from qplan.passes.quantise import quantise
from qplan.passes.quantise.allocation import allocate
from qplan.passes.quantise.feedback import after_feedback, feedback_for
from qplan.passes.quantise.hessians import Hessian
from qplan.passes.quantise.matrices import find_matrices, storages
from qplan.passes.quantise.rounding import quantise_matrix
from qplan.passes.quantise.sensitivity import Sensitivity
from qplan.passes.tasks import Forward
from qplan.passes.trace import trace

CPU = "{kind: cpu, backend: %s, peak_flops: 100 GFLOPS, bandwidth: 20 GB/s, memory: 4 GB, tdp: 20 W}"
GAINS = (0.125, 0.5, 1, 4, 32)


class Branches(nn.Module):
    """Equal matrices that count for ever more."""

    def __init__(self):
        super().__init__()
        self.parts = zoo.randomised(nn.ModuleList(nn.Linear(256, 32, bias=False) for _ in GAINS))

    def forward(self, x):
        return sum(
            part(x + index) * gain for index, (part, gain) in enumerate(zip(self.parts, GAINS, strict=True))
        )


@pytest.fixture(scope="module")
def branches():
    inputs = parse_inputs(["x=float32[2,64,256]"], "--input")
    return canonicalise(trace(Forward("model", Branches().eval(), None, inputs)))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its down projection is too narrow to rotate."""
    return zoo.save_wide_llama(tmp_path_factory.mktemp("llama"), intermediate_size=96)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def edge(folder, backend, workload=""):
    (file := folder / "edge.yaml").write_text(f"devices: {{cpu: {CPU % backend}}}\nworkload: {{{workload}}}")
    return file


@pytest.mark.parametrize("form", LOOKUP_FORMATS.values(), ids=LOOKUP_FORMATS)
def test_a_tables_stated_error_is_its_own_and_rounding_reaches_it(form):
    x = np.linspace(-7, 7, 4001)
    density = np.exp(-(x**2) / 2) / np.exp(-(x**2) / 2).sum()
    centred = np.array(form.levels) + 0.5
    steps = np.linspace(2, 4, 60) / centred[-1]
    least = min(density @ np.abs(x[:, None] - centred * step).min(1) ** 2 for step in steps)
    assert len(form.levels) == 2**form.bits and math.isclose(least, form.distortion, rel_tol=0.01)
    matrix = normal(64, 512)
    for rotated in (True, False):
        found = quantise_matrix(matrix, form.name, rotated=rotated)
        assert set(found.quants.flat) <= set(form.levels)
        assert np.square(found.widen() - matrix.numpy()).mean() < form.distortion


@given(st.sampled_from([row for row in STORED.values() if row.integer]), st.integers(1, 9), st.integers(1, 9))
def test_values_come_back_from_their_compact_form(form, rows, columns):
    levels = form.levels or range(form.limits[0], form.limits[1] + 1)
    quants = np.random.default_rng(rows).choice(levels, (rows, columns)).astype(np.int8)
    packed = compact(quants, form.name)
    assert len(packed) == (quants.size if form.bits > 4 else -(-quants.size // 2))
    np.testing.assert_array_equal(from_compact(lambda: packed, quants.shape, form.name).load(), quants)


@pytest.mark.parametrize("rotated", [True, False])
def test_the_inputs_after_feedback_predict_what_feedback_gains(rotated):
    matrix, x = normal(64, 256), normal(2000, 256, seed=1) + normal(2000, 8, seed=2) @ normal(8, 256, seed=3)
    alone, fed = (
        (
            x @ (torch.from_numpy(quantise_matrix(matrix, "lut5", how, rotated=rotated).widen()) - matrix).T
        ).norm()
        for how in (None, feedback_for(Hessian(x, len(x)), rotated))
    )
    predicted = after_feedback(x, rotated).norm() / x.norm()
    assert fed < 0.5 * alone and 0.8 < predicted / (fed / alone) < 1.25


@given(st.lists(st.floats(-4, 4), min_size=5, max_size=5), st.floats(3.1, 6))
def test_no_other_choice_in_as_few_bytes_does_less_harm(branches, exponents, bits):
    ways = storages(find_matrices(branches), Workload().with_bits(bits), set(branches.graph.nodes))
    found = {weight: Sensitivity(10**power, 0.0) for weight, power in zip(ways, exponents, strict=True)}

    def totals(names):
        pairs = list(zip(ways, names, strict=True))
        return sum(sizes[name] for _, name in pairs), sum(found[w].harm(STORED[name]) for w, name in pairs)

    way = next(iter(ways.values()))
    sizes = {name: way.bytes(name) for name in way.formats}
    size, harm = totals(allocate(ways, found).values())
    step = sizes["lut4"] - sizes["lut3"]
    assert 0 <= 5 * way.allowance - size + 1e-6 < 2 * step
    ranked = sorted(range(5), key=exponents.__getitem__)  # a better choice would be in the same order
    for names in itertools.combinations_with_replacement(way.formats, 5):
        other_size, other_harm = totals(names[ranked.index(index)] for index in range(5))
        assert other_size > size - step or other_harm >= harm


def test_the_bits_go_where_they_help_and_more_of_them_lose_less(branches):
    cases, nodes = [{"x": normal(2, 64, 256)}], set(branches.graph.nodes)

    def rounded(workload, probes):
        program, kept = quantise(branches, workload, cases, probes, rotating=nodes)
        error = (interpret(program, cases[0])[0] - interpret(branches, cases[0])[0]).norm()
        return [form.format.bits for form in program.quantised.values()], kept, error

    bits, kept, error = rounded(Workload().with_bits(4.5), cases)
    assert bits == sorted(bits) and bits[0] == 3 and bits[-1] > 5 and sum(bits) == 22
    assert kept[0].name == "parts.4" and kept[0].precision == f"int{bits[-1]}"
    assert error < 0.5 * rounded(Workload().with_bits(4.5), ())[2]
    assert rounded(Workload().with_bits(5.5), cases)[2] < error < rounded(Workload().with_bits(3.5), cases)[2]
    as_int4 = rounded(Workload(weights="int4"), cases)[0]
    assert as_int4 == sorted(as_int4) and as_int4[0] == 4 and sum(as_int4) == 22


def test_a_matrix_that_no_probe_reaches_counts_as_an_ordinary_one(branches):
    ways = storages(find_matrices(branches), Workload().with_bits(5.1), set(branches.graph.nodes))
    found = {weight: Sensitivity(float(index > 0), 0.0) for index, weight in enumerate(ways)}
    assert set(allocate(ways, found).values()) == {"lut5"}


@pytest.mark.parametrize(("backend", "bits", "held"), [("tvm", 3.9, "int3"), ("onnx", 6, "int8")])
def test_a_bundle_takes_the_bits_that_were_asked_and_planned(
    backend, bits, held, llama, tmp_path, monkeypatch
):
    target = with_options(edge(tmp_path, backend, "max_context: 32"), None, 10.0, bits=bits)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # where the build cache is on
    summary = compile_model(source(llama), target, tmp_path / "out", options=Options(build_cache=True))
    assert bits - 0.6 < summary.quantisation.bits <= bits and held in summary.quantisation.bytes_by_precision
    assert json.loads((tmp_path / "out/manifest.json").read_text())["workload"]["bits"] == bits
    assert any("mixes int4 and int8" in note for note in summary.remarks) == (backend == "onnx")
    if backend == "tvm":
        planned = plan_model(source(llama), target).decision.memory["cpu"].weights
        assert planned == pytest.approx(summary.quantisation.weight_bytes, rel=0.1)
        return
    for step in ("outlier_shifts", "sensitivities", "hessians"):  # the cache spares each pass over the model
        monkeypatch.setattr(quantiser, step, None)
    target = with_options(edge(tmp_path, backend, "max_context: 32"), None, 9.0, bits=bits)
    again = compile_model(source(llama), target, tmp_path / "out", options=Options(build_cache=True))
    assert "quantisation" in again.reused and again.quantisation == summary.quantisation


def test_convolutions_take_uneven_levels_too(tmp_path):
    target = with_options(edge(tmp_path, "tvm"), None, 10.0, bits=4)
    model = source(f"{ZOO}:Convolutions", zoo.Convolutions.inputs)
    stored = compile_model(model, target, tmp_path / "out").quantisation  # which verifies it
    assert "int3" in stored.bytes_by_precision


def test_a_plan_says_when_the_scales_take_more_than_was_asked(llama, tmp_path):
    plan = plan_model(source(llama), with_options(edge(tmp_path, "tvm"), None, None, bits=3))
    assert any("bits a weight, and not 3" in note for note in plan.summary.remarks)


def test_an_engine_without_the_formats_refuses_with_the_cure(llama, tmp_path):
    with pytest.raises(QplanError, match=r"at least 4\.5 bits on .*, not 3\.5; use --bits 4\.5, or the tvm"):
        plan_model(source(llama), with_options(edge(tmp_path, "onnx"), None, None, bits=3.5))


@pytest.mark.parametrize(
    ("stated", "options", "expected"),
    [
        ("bits: 3.5", {}, ("int4", 3.5)),
        ("bits: 6.5 bits", {}, ("int8", 6.5)),
        ("bits: 3.5", {"weights": "fp16"}, ("fp16", None)),
        ("weights: fp16", {"bits": 5}, ("int4", 5)),
    ],
)
def test_either_option_replaces_both_of_the_targets_keys(stated, options, expected, tmp_path):
    workload = with_options(edge(tmp_path, "tvm", stated), None, None, **options).workload
    assert (workload.weights, workload.bits) == expected


@pytest.mark.parametrize(
    ("stated", "options", "message"),
    [
        ("bits: 2", [], "workload.bits: '2' is no number of bits from 3 to 8"),
        ("bits: true", [], "no number of bits"),
        ("bits: 4, weights: fp16", [], "workload.bits: it makes the weights integers, not fp16"),
        ("", ["--bits", "0"], "--bits: '0.0' is no number of bits from 3 to 8"),
        ("", ["--bits", "4", "--weights", "fp16"], "--bits: it makes the weights integers"),
    ],
)
def test_bad_bits_are_refused_before_the_model_is_read(stated, options, message, tmp_path):
    assert message in refusal(qplan("plan", "absent.pt", "--target", edge(tmp_path, "tvm", stated), *options))


@pytest.mark.parametrize("outgrown", [{"tvm"}, {"tvm", "onnx", "openvino"}], ids=["one", "all"])
def test_another_engine_is_tried_when_the_real_weights_do_not_fit(outgrown, llama, tmp_path, monkeypatch):
    def decide(traced, target):
        if traced.program.quantised and (backend := target.devices["cpu"].backend) in outgrown:
            raise NoRoomError(f"too large on {backend}")
        return real(traced, target)

    real = planning.decide
    monkeypatch.setattr(planning, "decide", decide)
    file = edge(tmp_path, "auto", "max_context: 32")
    given = source(llama), with_options(file, None, 10.0, weights="int4"), tmp_path / "out"
    if len(outgrown) > 1:
        with pytest.raises(NoRoomError, match="too large on tvm"):
            compile_model(*given)
    else:
        summary = compile_model(*given)
        assert summary.plan["decode"][0].backend != "tvm"
        assert any("passed over tvm" in note for note in summary.remarks)
