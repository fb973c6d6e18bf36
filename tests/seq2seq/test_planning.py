"""What an encoder-decoder costs, where it may be placed, how it is verified, and what is refused."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from encoder_decoders import build
from harness import executor_of, plant, source, target_with
from torch.utils.flop_counter import FlopCounterMode

from qplan import compiler
from qplan.build.autotune import sample
from qplan.build.autotune.timing import run_trial
from qplan.build.planning import decide
from qplan.build.verify.plans import verify
from qplan.build.verify.reference import Reference
from qplan.data.plan import Search
from qplan.data.request import Options
from qplan.data.saved import parse_summary
from qplan.errors import MismatchError, QplanError
from qplan.report.sections.words import pins
from qplan.runtime import Bundle
from qplan.runtime.format.manifest import read_manifest
from qplan.target import load_target

PROMPT, EDGE, LAYERS = 96, 6, 14
TWO = """
devices:
  a: {backend: onnx, peak_flops: 1 TFLOPS, bandwidth: 10 GB/s, memory: 4 GiB, tdp: 10 W}
  b: {backend: onnx, peak_flops: 1 TFLOPS, bandwidth: 10 GB/s, memory: 4 GiB, tdp: 10 W%s}
links: [{between: [a, b], bandwidth: 1 GB/s, latency: 50 ms}]
"""


@pytest.fixture(scope="module")
def planned(pair_folder):
    return compiler.plan_model(source(pair_folder("bart")), target_with(prompt_tokens=PROMPT), Search("ort"))


@pytest.fixture
def target(tmp_path):
    def load(extra="", keys=""):
        (tmp_path / "t.yaml").write_text(TWO % keys + extra)
        return load_target(tmp_path / "t.yaml")

    return load


def replanned(planned, target, **search):
    return decide(
        dataclasses.replace(planned, search=Search(**search)), target.with_context(200)
    ).summary.as_dict()


def test_the_encoder_is_costed_once_as_torch_counts_it(planned):
    with FlopCounterMode(display=False) as counter:
        build("bart")(input_ids=torch.ones(1, PROMPT).long(), decoder_input_ids=torch.ones(1, 1).long())
    layers = planned.summary.as_dict()["layers"]
    # Torch counts no norm, sum or activation, and these layers are narrow.
    assert 1 < sum(layer["prefill"]["flops"] for layer in layers) / counter.get_total_flops() < 1.06
    assert [any(layer["decode"]["seconds"].values()) for layer in layers] == [
        i >= EDGE for i in range(LAYERS)
    ]
    assert [
        [stage["layers"] for stage in stages] for stages in planned.summary.as_dict()["plan"].values()
    ] == [
        [[0, EDGE], [EDGE, LAYERS]],
        [[EDGE, LAYERS]],
    ]


def test_memory_holds_the_longest_sources_keys_and_values(planned):
    one = 2 * 2 * 200 * 32 * 4  # blocks, keys and values, positions, width, bytes
    assert (
        planned.summary.as_dict()["memory"]["ort"]["cache"] == 2 * one
    )  # the answer's own, and the source's


@pytest.mark.parametrize("method", ["pgsam", "exact"])
def test_a_token_crosses_a_link_only_inside_the_decoder(method, planned, target):
    def per_token_s(count):
        return replanned(planned, target(), split=f"b:{count},a", method=method)["prediction"]["per_token_s"]

    assert per_token_s(EDGE - 1) == pytest.approx(per_token_s(EDGE))
    assert per_token_s(EDGE) < 0.01
    assert per_token_s(EDGE + 1) == pytest.approx(0.1, abs=0.01)  # there, and back


def test_prefill_and_decode_pin_the_two_halves(planned, target):
    summary = replanned(planned, target(), prefill="a,b", decode="b")
    assert pins(parse_summary(summary).plan) == ["--prefill a:3,b:3", "--decode b"]
    with pytest.raises(QplanError, match=r"encoder \(6 layers\) and --decode its decoder \(8\); give both"):
        replanned(planned, target(), prefill="a")


def test_it_is_compiled_for_a_worker_with_verified_standbys(pair_folder, target, tmp_path):
    extra = "hosts: {far: {address: '127.0.0.1:7000'}}\nsurvive_failures: 1\nworkload: {concurrency: 2}"
    output, search = tmp_path / "bundle", Search(prefill="b", decode="a")
    summary = compiler.compile_model(
        source(pair_folder("bart")), target(extra, ", host: far"), output, search
    )
    assert [0 < each.verification.error < 1e-4 for each in summary.standby] == [True, True]
    contents = read_manifest(output)

    def routes(encoder, decoder):
        rest = [f"{decoder}.{EDGE}-{LAYERS}"]
        return {"encode": [f"{encoder}.0-{EDGE}"], "prefill": rest, "decode": rest}

    assert {plan.name: plan.phases for plan in contents.deployment.plans} == {
        "main": routes("b", "a"),
        "without a": routes("b", "b"),
        "without b": routes("a", "a"),
    }
    assert (contents.deployment.devices["b"].host, contents.overlap) == ("far", 2)


def test_an_encoder_result_of_another_request_is_caught(pair_folder, pair_bundle, tmp_path):
    plan = compiler.plan_model(source(pair_folder("whisper")), target_with(), weights=True)
    reference, bundle = Reference(plan.model, plan.program, "fp32"), Bundle(pair_bundle("whisper"), slots=2)
    sound, seen = executor_of(bundle), []

    def the_first(slot, array):
        seen.append(array)
        sound.encode(slot, seen[0])

    def the_neighbours(slot, array):
        seen.append(array)
        sound.encode(slot, seen[-1 - slot])

    assert "2 random inputs through" in verify(reference, bundle.manifest, sound, tmp_path).checked
    for encode, where in (
        (the_first, r"tokens 0 to \d+ for input_features"),
        (the_neighbours, "two requests"),
    ):
        faulty = SimpleNamespace(encode=encode, step=sound.step, fork=sound.fork)
        with pytest.raises(MismatchError, match=where):
            verify(reference, bundle.manifest, faulty, tmp_path)


def test_a_fault_in_a_standbys_encoder_is_caught(pair_folder, target, monkeypatch, tmp_path):
    code = f"""
        def _run(self, *arguments, sound=OnnxEngine._run):
            factor = 2 if self.stage.name == "b.0-{EDGE}" else 1
            return {{name: y * factor for name, y in sound(self, *arguments).items()}}

        OnnxEngine._run = _run
    """
    plant(monkeypatch, "engines/onnx_runtime.py", code)
    steps = []
    with pytest.raises(MismatchError, match="the compiled stages differ from PyTorch"):
        compiler.compile_model(
            source(pair_folder("bart")),
            target("survive_failures: 1"),
            tmp_path / "bundle",
            Search("a"),
            Options(progress=steps.append),
        )
    assert steps[-1] == "verifying the standby without a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["input_ids=int64[1,8]"]}, "drop --input"),
        ({"draft": True}, "it is an encoder-decoder, and --draft joins two decoders"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message, pair_folder, target):
    model = functools.partial(source, pair_folder("bart"))
    with pytest.raises(QplanError, match=message):
        compiler.plan_model(
            model(options.get("inputs", ())),
            target(),
            options=Options(draft=options.get("draft") and model()),
        )


def test_other_state_is_refused_by_feature_and_module(pair_folder):
    """Its positions skip any padding among the earlier tokens."""
    with pytest.raises(QplanError, match=r"cumsum.default in decoder.embed_positions mixes or counts tokens"):
        compiler.plan_model(source(pair_folder("m2m")), target_with())


def test_static_shapes_take_no_text(planned, target):
    static = target(keys=", static_shapes: true")
    assert (
        "its shapes are static, and the encoder reads input_ids" in replanned(planned, static)["unused"]["b"]
    )


def test_a_trial_times_the_halves_apart(planned):
    program, layers, target = planned.program, planned.layers, planned.target
    pieces = sample.pieces(sample.signatures(program, layers), planned.costs.layers, 2**20, EDGE)
    assert [(piece.start, piece.stop) for piece in pieces] == [(0, EDGE), (EDGE, LAYERS)]
    measured, failed = run_trial(program, layers, pieces, [target.devices["ort"]], target.workload)
    assert not failed
    assert all(measured["onnx"].phases[phase].seconds > 0 for phase in ("prefill", "decode"))
