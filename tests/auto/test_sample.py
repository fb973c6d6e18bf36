import pytest

from qplan.build.autotune.sample import Piece, pieces, weighed
from qplan.data.profile import Layer, Scaled

# By signature: the bytes that a layer holds, and that it reads. An embedding reads almost none of its own.
SIZES = {"e": (100, 0), "a": (3, 3), "w": (3, 3), "m": (7, 7), "h": (100, 100), "p": (1, 1)}


def sample(signatures, cache_bytes):
    layers = [
        Layer(kind, Scaled(SIZES[kind][1]), Scaled(SIZES[kind][1]), {str(index): SIZES[kind][0]})
        for index, kind in enumerate(signatures)
    ]
    return pieces(signatures, layers, cache_bytes)


def test_a_decoder_is_tried_on_blocks_that_pass_the_cache_and_on_its_head():
    assert sample("e" + "am" * 30 + "h", 45) == [Piece(1, 11, 6.0), Piece(61, 62)]


def test_with_no_large_head_the_blocks_are_three_times_the_cache():
    assert sample("e" + "am" * 30 + "p", 25) == [Piece(1, 17, 3.75)]


def test_a_head_that_is_far_over_the_cache_is_tried_only_if_it_is_much_of_the_model():
    assert sample("e" + "am" * 90 + "h", 2) == [Piece(1, 3, 90.0)]
    assert sample("e" + "am" * 20 + "h", 2) == [Piece(1, 3, 20.0), Piece(41, 42)]


def test_the_blocks_stand_for_the_time_of_every_untried_layer_on_their_side_of_an_encoder():
    seconds = {"prefill": [1, 2, 1, 1, 1, 3], "decode": [0, 0, 0, 4, 1, 3]}
    encoder, decoder, head = weighed([Piece(1, 2, 2.0), Piece(3, 4, 2.0), Piece(5, 6)], seconds, edge=3)
    assert (encoder.scale_in("prefill"), head.scale_in("decode")) == (2.0, 1.0)
    assert [decoder.scale_in(phase) for phase in ("prefill", "decode", "")] == [2.0, 1.25, 2.0]


def test_blocks_that_take_turns_are_tried_together():
    assert sample("h" + "wmwmam" * 9, 1) == [Piece(0, 1), Piece(1, 7, 9.0)]


@pytest.mark.parametrize(("signatures", "cache_bytes"), [("e" + "am" * 30 + "h", 280), ("eamh", 1), ("h", 1)])
def test_a_model_that_is_small_or_repeats_nothing_is_tried_whole(signatures, cache_bytes):
    assert sample(signatures, cache_bytes) == [Piece(0, len(signatures))]
