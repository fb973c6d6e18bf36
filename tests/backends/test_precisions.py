"""Narrow weights and caches, on every back end. The reference is PyTorch with the same narrowed weights."""

import dataclasses
import functools
import itertools
import platform
from unittest import mock

import numpy as np
import pytest
import torch
import zoo
from harness import DEVICES, SPLITS, ZOO, compile_to, target_with
from sequences import Sequences, tokens

from qplan.backends.tvm.kernels.pairs import length_limit
from qplan.backends.tvm.packing import LONGEST_WEIGHTS, pair_scales, run_length
from qplan.build.emit import stage as emitting
from qplan.data.precisions import precisions_on
from qplan.errors import QplanError
from qplan.passes.interpret import call, decoder_inputs, interpret
from qplan.passes.ops import aten
from qplan.passes.program import is_call
from qplan.runtime import Bundle, BundleError
from qplan.runtime.inputs import feeds

# Each precision of weights and of cache, a head size that needs padding, a window and a soft cap.
CASES = [
    ("llama", "fp16", "fp16"),
    ("mistral", "int8", "fp32"),
    ("gpt2", "int4", "int8"),
    ("gemma2", "fp16", "fp16"),
]
# Of the error's norm to the result's: what rounding a cache, or a product's inputs, may add.
NOISE = {"fp32": 1e-4, "fp16": 5e-3, "int8": 0.08, "int4": 0.08}


def can_hold(way, name, cache):
    engines = DEVICES if way == "split" else [way]
    capped = name == "gemma2" and cache != "fp32"
    return not (("onnx" in engines and cache == "int8") or ("openvino" in engines and capped))


def compiled(folder, *args, **options):
    """The bundle, the narrowed program that it was made from, and how the reference computes a node."""
    with mock.patch.object(emitting, "lower_stage", wraps=emitting.lower_stage) as lower:
        compile_to(folder, *args, **options)
    program, coded = lower.call_args.args[0], set()
    for _, layers, start, stop, name, _ in (each.args for each in lower.call_args_list):
        if name.startswith("tvm") and options["weights"] == "fp16" and platform.machine() == "x86_64":
            coded |= {node for layer in layers[start:stop] for node in layer.nodes}
    return folder, program, functools.partial(as_16_bit_integers, program, coded)


def as_16_bit_integers(program, coded, node, args, kwargs):
    """On x86, TVM rounds both sides of an fp16 linear layer to integers, which costs about 5e-5 a layer."""
    if node not in coded or not is_call(node, aten.linear.default, aten.embedding.default):
        return call(node, args, kwargs)
    place, args = int(is_call(node, aten.linear.default)), [*args]
    if any(is_call(reader, aten.linear.default) for reader in coded & node.args[place].users.keys()):
        weight = program.stored(node.args[place])  # a tied table is looked up as it is multiplied
        step = torch.tensor(pair_scales(weight.half().numpy(), 1))[:, None]
        args[place] = (weight / step).round() * step
    if place:
        length = length_limit(LONGEST_WEIGHTS, run_length(args[0].shape[-1]))  # these rows are one run
        step = args[0].norm(dim=-1, keepdim=True) / length
        args[0] = (args[0] / step).round() * step
    return call(node, args, kwargs)


@pytest.fixture(scope="module")
def build(decoder_folder, tmp_path_factory):
    @functools.cache
    def once(way, name, weights, cache):
        cache = cache if can_hold(way, name, cache) else "fp32" if name == "gemma2" else "fp16"
        folder = tmp_path_factory.mktemp("bundle")
        noise = max(NOISE[cache], NOISE["fp32" if weights == "fp16" else weights])
        # The planner's own cuts would follow this machine's rates. An input near a tie rounds either way, and
        # further products magnify that, so under the tightest bound TVM takes only the last one.
        cuts = "ort:2,ov:3,tvm" if noise == NOISE["fp32"] else "ort:2,ov:1,tvm"
        pin = cuts if way == "split" else SPLITS[way]
        return *compiled(folder, decoder_folder(name), pin, weights=weights, cache=cache), noise

    return once


def assert_near(found, expected, noise):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.linalg.norm(found - expected) <= noise * np.linalg.norm(expected)


class QuantisedSequences(Sequences):
    """Holds each move against the quantised program that the bundle was made from."""

    def __init__(self, folder, program, compute, noise):
        super().__init__(None, folder, noise)
        self.program, self.compute = program, compute

    @torch.no_grad()
    def logits(self, ids):
        (logits,) = interpret(self.program, decoder_inputs([ids]), self.compute)
        return logits.numpy()[0]

    def compare(self, found, expected):
        parts = np.split(found, np.cumsum([len(rows) for rows in expected[:-1]], dtype=int))
        for part, rows in zip(parts, expected, strict=True):
            assert_near(part, rows, self.tolerance)


@pytest.mark.parametrize("case", CASES, ids="-".join)
@pytest.mark.parametrize("way", SPLITS)
class TestDecoder:
    """A cache that the engine cannot hold gives way to the nearest that it can."""

    @pytest.fixture
    def sequences(self, way, case, build):
        return QuantisedSequences(*build(way, *case))

    def test_batches_of_unequal_length_and_rewinds(self, sequences):
        sequences.step((0, 0, tokens(3, 0)), (1, 0, tokens(40, 1)))
        sequences.step((0, 3, [5]), (1, 40, [6]), (2, 0, [7]))
        sequences.step((2, 1, [8]), (3, 0, tokens(70, 2)), (0, 4, [9, 10]))
        sequences.step((3, 30, tokens(5, 3)), (1, 13, [2]))
        sequences.step((3, 35, [1]), (0, 0, [2]))

    def test_a_fork_is_exact_and_goes_its_own_way(self, sequences):
        sequences.step((1, 0, tokens(37, 0)), (2, 0, tokens(50, 1)))
        sequences.fork(1, 2)
        np.testing.assert_array_equal(sequences.step((1, 37, [4])), sequences.step((2, 37, [4])))
        sequences.step((1, 5, [2]))
        sequences.step((2, 38, [3]))
        with pytest.raises(BundleError, match="no slot 4"):
            sequences.fork(1, 4)

    def test_what_a_slot_held_before_cannot_reach_the_output(self, sequences):
        sequences.step((0, 0, tokens(50, 0)))
        sequences.spoil(0)
        sequences.step((0, 0, tokens(3, 1)))
        sequences.step((0, 3, [7]))


@torch.no_grad()
def test_tvms_fp16_products_lose_nothing_but_their_rounding_to_integers(decoder_folder, tmp_path):
    """By the median token, since a few meet a tie."""
    model = decoder_folder("gemma2")
    folder, program, compute = compiled(tmp_path, model, "tvm", weights="fp16", cache="fp32")
    ids = [[token] for token in tokens(31, 0)]
    found = Bundle(folder).infer(input_ids=ids)["logits"][:, 0]

    def errors(how):
        expected = interpret(program, decoder_inputs(ids), how)[0].numpy()[0]
        return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)

    assert np.median(errors(compute)) < 1e-5
    assert errors(call).max() < 1e-3


@pytest.mark.parametrize("case", CASES[::2], ids="-".join)
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(DEVICES, 2)))
def test_state_is_handed_over_as_fp32(first, second, case, build):
    giver, sampler = (QuantisedSequences(*build(way, *case)) for way in (first, second))
    giver.step((0, 0, tokens(37, 0)))
    state = giver.state(0)
    assert {part.dtype for part in state.values()} == {np.dtype(np.float32)}
    sampler.take(3, giver, 0, 35)
    for name, part in sampler.state(3).items():
        assert_near(part, state[name][:, :35], 0.01)
    sampler.tolerance = max(giver.tolerance, sampler.tolerance)
    sampler.step((3, 35, [2]))
    sampler.step((3, 36, [3, 4]))


@pytest.mark.parametrize("way", SPLITS)
@pytest.mark.parametrize(
    ("net", "weights"), [(zoo.Convolutions, "int4"), (zoo.UNet, "fp16"), (zoo.Assorted, "int8")]
)
def test_forward(net, weights, way, tmp_path):
    folder, program, _ = compiled(tmp_path, f"{ZOO}:{net.__name__}", SPLITS[way], net.inputs, weights=weights)
    assert program.quantised
    bundle = Bundle(folder)
    arrays = feeds.sample(bundle.manifest, dict.fromkeys(bundle.manifest.axes, 3), seed=100)
    with torch.no_grad():
        expected = interpret(program, {name: torch.tensor(array) for name, array in arrays.items()})
    for found, answer in zip(bundle.infer(arrays).values(), expected, strict=True):
        assert_near(found, answer.numpy(), NOISE["fp32" if weights == "fp16" else weights])


def holds(backend, soft_cap=False, convolutions=False, runs_on=None, **workload):
    target = target_with(**workload)
    device = target.devices[DEVICES[backend]]
    device = dataclasses.replace(device, runs_on=runs_on or device.runs_on)
    return precisions_on(device, target.workload, soft_cap, convolutions)


def test_what_an_engine_widens_is_noted_with_an_alternative():
    widened = holds("onnx", weights="fp16")
    assert (widened.weights, widened.cache) == ("fp32", "fp32")
    assert "openvino or tvm" in widened.notes[0]
    capped = holds("openvino", soft_cap=True, weights="int4")
    assert (capped.weights, capped.cache) == ("int4", "fp32")
    assert "tvm" in capped.notes[0]
    floats = holds("openvino", convolutions=True, weights="int8")
    assert floats.weights == "fp32"
    assert "--activations int8" in floats.notes[0]
    assert holds("onnx", convolutions=True, weights="int8", activations="int8").weights == "int8"
    assert dataclasses.astuple(holds("openvino", weights="fp16"))[:5] == ("fp16", "fp16", (), "fp32", False)


@pytest.mark.parametrize(
    ("backend", "asked", "cure"),
    [
        ("onnx", {"cache": "int8"}, "use an fp16 cache"),
        ("openvino", {"cache": "int8", "runs_on": "GPU"}, "use an fp16 cache"),
        ("openvino", {"cache": "fp16", "soft_cap": True}, "use the tvm back end"),
        ("tvm", {"cache": "int4"}, "use int8"),
    ],
)
def test_a_cache_that_an_engine_cannot_hold_is_refused(backend, asked, cure):
    with pytest.raises(QplanError, match=rf"three-engines.yaml:\d+: devices.*{cure}"):
        holds(backend, **asked)


def test_openvino_compiles_no_int8_cache_under_a_soft_cap(decoder_folder, tmp_path):
    with pytest.raises(QplanError, match="soft cap"):
        compile_to(tmp_path, decoder_folder("gemma2"), "ov", cache="int8")
