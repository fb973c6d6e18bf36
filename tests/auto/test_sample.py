import pytest

from qplan.auto.sample import Piece, pieces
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
    assert sample("e" + "am" * 30 + "h", 25) == [Piece(1, 7, 10.0), Piece(61, 62)]


def test_with_no_large_head_the_blocks_pass_the_cache_by_half():
    assert sample("e" + "am" * 30 + "p", 25) == [Piece(1, 9, 7.5)]


def test_blocks_that_take_turns_are_tried_together():
    assert sample("h" + "wmwmam" * 10, 1) == [Piece(0, 1), Piece(1, 7, 10.0)]


@pytest.mark.parametrize(("signatures", "cache_bytes"), [("e" + "am" * 30 + "h", 280), ("eamh", 1), ("h", 1)])
def test_a_model_that_is_small_or_repeats_nothing_is_tried_whole(signatures, cache_bytes):
    assert sample(signatures, cache_bytes) == [Piece(0, len(signatures))]
