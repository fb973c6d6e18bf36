"""Takes a member's part of a matrix that is quantised already, so that its values are the whole model's."""

import math
from dataclasses import replace

import numpy as np

from qplan.data.weights import Deferred, QuantisedWeight


def part_of(weight: QuantisedWeight, dim: int, places: np.ndarray) -> QuantisedWeight:
    """Any of its rows, or one run of its columns. The whole is read only while that part is."""
    shape = (len(places), weight.shape[1]) if dim == 0 else (weight.shape[0], len(places))
    part = replace(weight, values=Deferred(shape, lambda: weight.quants.take(places, dim)))
    if weight.scales is None:
        return part
    if dim == 0:
        return replace(part, scales=weight.scales[places])
    start, stop = int(places[0]), int(places[-1]) + 1
    assert stop - start == len(places)
    group = math.gcd(weight.group, start, 0 if stop == weight.shape[1] else stop)
    return replace(part, scales=weight.scales[:, np.arange(start, stop, group) // weight.group], group=group)
