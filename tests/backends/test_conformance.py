"""One suite for every back end, for a split across all three, and for a toy. The reference is PyTorch."""

import functools
import itertools

import numpy as np
import pytest
import toy
import zoo
from harness import DEVICES, SPLITS, ZOO, assert_close, eager
from sequences import Sequences, tokens

from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines import Chunk
from qplan.runtime.inputs import feeds

ALONE, WAYS = {**DEVICES, "toy": "toy"}, {**SPLITS, "toy": "toy"}
every_backend = pytest.mark.parametrize("split", ALONE.values(), ids=ALONE)
every_way = pytest.mark.parametrize("split", WAYS.values(), ids=WAYS)
every_decoder = pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mistral", "neox"])


@pytest.fixture(scope="module")
def build(compile_once, tmp_path_factory):
    def compile_for(model, split, inputs=()):
        if split != "toy":
            return compile_once(model, split, inputs)
        with toy.registered(tmp_path_factory.mktemp("toy")) as target:
            return compile_once(model, split, inputs, target=target)

    with toy.engine_installed():
        yield compile_for


@pytest.fixture(scope="module")
def decoder_bundle(decoder_bundle, decoder_folder, build):
    on_toy = functools.cache(lambda name: build(decoder_folder(name), "toy"))
    return lambda name, split: on_toy(name) if split == "toy" else decoder_bundle(name, split)


@pytest.fixture
def sequences(name, split, decoder_bundle):
    return Sequences(name, decoder_bundle(name, split))


@every_decoder
@every_way
class TestDecoder:
    def test_prefill_then_decode_around_the_window(self, sequences):
        for length in (1, 7, 8, 9, 40):
            sequences.step((0, 0, tokens(length, length)))
            for position in range(length, length + 3):
                sequences.step((0, position, tokens(1, position)))

    def test_several_tokens_on_a_cache(self, sequences):
        for position, count in ((0, 5), (5, 2), (7, 70)):
            sequences.step((2, position, tokens(count, position)))

    def test_batches_of_unequal_length(self, sequences):
        sequences.step((0, 0, tokens(3, 0)), (1, 0, tokens(11, 1)))
        sequences.step((0, 3, [5]), (1, 11, [6]), (2, 0, [7]))
        sequences.step((2, 1, [8]), (3, 0, tokens(35, 2)), (0, 4, [9, 10]))
        sequences.step((3, 35, [1]), (1, 12, [2]), (2, 2, [3]), (0, 6, [4]))

    def test_rewind(self, sequences):
        sequences.step((0, 0, tokens(20, 0)))
        sequences.step((0, 13, tokens(2, 1)))
        sequences.step((0, 14, tokens(200, 2)))
        sequences.step((0, 17, [3]))
        sequences.step((0, 18, [4]))
        sequences.step((0, 0, [5]))

    def test_fork_and_free(self, sequences):
        sequences.step((1, 0, tokens(12, 0)))
        sequences.step((1, 10, [1]))
        sequences.fork(1, 2)
        sequences.step((1, 11, [2]), (2, 11, [3]))
        sequences.executor.free(1)
        with pytest.raises(BundleError, match="does not continue"):
            sequences.step((1, 12, [4]))
        sequences.step((2, 12, [4]), (1, 0, [5, 6]))

    def test_what_a_slot_held_before_cannot_reach_the_output(self, sequences):
        sequences.step((0, 0, tokens(50, 0)))
        sequences.spoil(0)
        sequences.step((0, 0, tokens(3, 1)))
        sequences.step((0, 3, [7]))


@every_decoder
@pytest.mark.parametrize(("first", "second"), list(itertools.product(WAYS, repeat=2)))
def test_state_is_handed_over(name, first, second, decoder_bundle):
    giver, sampler = (Sequences(name, decoder_bundle(name, WAYS[way])) for way in (first, second))
    giver.step((0, 0, tokens(37, 0)))
    giver.step((0, 34, [1]))
    sampler.take(3, giver, 0, 35)
    sampler.step((3, 35, [2]))
    sampler.step((3, 36, [3, 4]))


@every_backend
def test_the_context_is_usable_to_its_end_and_no_further(split, decoder_bundle):
    sequences = Sequences("llama", decoder_bundle("llama", split))
    sequences.step((3, 0, tokens(zoo.POSITIONS - 1, 0)))
    sequences.step((3, zoo.POSITIONS - 1, [1]))
    for chunk in (
        Chunk(3, zoo.POSITIONS, 1),
        Chunk(4, 0, 1),
        Chunk(-1, 0, 1),
        Chunk(0, 1, 1),
        Chunk(0, 0, 1, 2),
    ):
        with pytest.raises(BundleError):
            sequences.executor.step([1], [chunk])


@every_way
@pytest.mark.parametrize("net", zoo.NETS, ids=lambda net: net.__name__)
def test_forward(net, split, build):
    bundle = Bundle(build(f"{ZOO}:{net.__name__}", split, net.inputs))
    for size in (1, 2, 7):
        sizes = {name: min(max(size, axis.low), axis.high) for name, axis in bundle.manifest.axes.items()}
        arrays = feeds.sample(bundle.manifest, sizes, seed=100 + size)
        for found, expected in zip(bundle.infer(arrays).values(), eager(net(), **arrays), strict=True):
            assert_close(found, expected)


@every_way
def test_a_padded_batch_through_an_encoder(split, build):
    bundle = Bundle(build(f"{ZOO}:bert", split))
    ids = np.random.default_rng(0).integers(0, 50, (2, 37))
    for arrays in (
        {"input_ids": ids},
        {"input_ids": ids, "attention_mask": (np.arange(37) < [[5], [37]]).astype(int)},
    ):
        found = bundle.infer(arrays)
        assert list(found) == ["last_hidden_state", "pooler_output"]
        for array, expected in zip(found.values(), eager(zoo.bert(), **arrays), strict=True):
            assert_close(array, expected)


@every_backend
def test_unusual_ids_never_give_a_plausible_wrong_answer(split, build):
    bundle = Bundle(build(f"{ZOO}:Lookups", split, zoo.Lookups.inputs))
    for x in ([[10, 3]], [[-1, 3]]):
        with pytest.raises(BundleError, match="in first is outside 0 to 9"):
            bundle.infer(x=x)
    assert_close(bundle.infer(x=[[9, 5000]])["output"], eager(zoo.Lookups(), [[9, 5000]])[0])
    try:
        found = bundle.infer(x=[[2, 123456789]])["output"]
    except BundleError:
        assert split == "ov"  # which computes integers in float32
    else:
        assert_close(found, eager(zoo.Lookups(), [[2, 123456789]])[0])
