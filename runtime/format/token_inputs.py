"""A decoder's inputs beside its token ids, and tokens that carry their own values of those.

Such a token is its id. So whatever keeps tokens in order to read them again, such as failover or a
recurrence, keeps those values too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Each is [1, tokens, ...]. A pass of plain text need not give them.
IMAGE_FEATURES = "image_features"  # zeros for text
IS_TEXT = "is_text"  # the factor of a token's own embedding
ROPE_POSITIONS = "rope_positions"  # in time, height and width; only with multimodal rope
AHEAD = "ahead"  # how many later tokens it attends to; only where an image's attention is bidirectional
# For a multi-token prediction (MTP) head, the hidden state that predicted the token. Such a head and its
# decoder also return one of this name for each token.
HIDDEN = "mtp_hidden"
TOKEN_INPUTS = (IMAGE_FEATURES, IS_TEXT, ROPE_POSITIONS, AHEAD, HIDDEN)

Shapes = Mapping[str, Sequence[Any]]  # of some of those, by name


class FedToken(int):
    shift = 0  # from a later token's position to its position in rope

    def values(self) -> Mapping[str, Any]:
        """Its row of each input that is not as for text."""
        raise NotImplementedError


def text_input(name: str, positions: np.ndarray, shape: Sequence[Any]) -> np.ndarray:
    """One input, for text at `positions`, [1, tokens]. `shape` is the input's own."""
    if name == AHEAD:
        return np.zeros(positions.shape, np.int64)
    if name == ROPE_POSITIONS:
        return positions[..., None].repeat(3, 2)
    if name == HIDDEN:  # a fixed wave, so that a head is verified and timed like any other decoder
        return np.sin((positions[..., None] + 1) * np.arange(1, shape[2] + 1)).astype(np.float32)
    return np.full((*positions.shape, shape[2]), name == IS_TEXT, np.float32)


def token_inputs(
    shapes: Shapes, ids: Sequence[int], position: int = 0, shift: int = 0
) -> dict[str, np.ndarray]:
    """For one sequence's tokens from `position` on. `shift` is that of the last `FedToken` before them."""
    positions = position + shift + np.arange(len(ids))[None]
    fed = [(index, token) for index, token in enumerate(ids) if isinstance(token, FedToken)]
    for index, token in fed:
        if token.shift != shift:
            positions[0, index:] += token.shift - shift
            shift = token.shift
    inputs = {name: text_input(name, positions, shape) for name, shape in shapes.items()}
    for index, token in fed:
        for name, row in token.values().items():
            if name in inputs:
                inputs[name][0, index] = row
    return inputs
