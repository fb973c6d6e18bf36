"""The orthogonal matrix that turns each block of a matmul's input, and of its weight's rows.

It leaves the matmul as it was, and spreads an outlier over its block, as in QuaRot (Ashkboos et al., 2024).
"""

import functools

import numpy as np

BLOCK = 64
LONGEST_RUN = 256  # rotated values that share a scale
# They come first, or inputs of one sign would add up to an outlier. A bent function spreads those evenly.
SIGNS = tuple((-1.0) ** (column & column >> 3).bit_count() for column in range(BLOCK))


@functools.cache
def matrix() -> np.ndarray:
    """`block @ matrix()` is the rotated block."""
    hadamard = [[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
    return (np.array(SIGNS)[:, None] * hadamard / BLOCK**0.5).astype(np.float32)


def run_for(columns: int) -> int:
    """Of a matrix of whole blocks: the longest that divides its rows."""
    return next(run for run in range(LONGEST_RUN, 0, -BLOCK) if columns % run == 0)
