"""Checks that a dynamic axis is a batch, before a static-shape device runs its items one by one."""

import numpy as np

from qplan.data.inputs import axes_of
from qplan.data.target import Device
from qplan.passes.eager import answerable, eager
from qplan.passes.effective_precision import not_static
from qplan.passes.interface import interface
from qplan.passes.model import Model
from qplan.passes.program import Program, shape
from qplan.runtime.check import TOLERANCE, error_of
from qplan.runtime.inputs import feeds

_ITEMS = 3


def check_independent(model: Model, program: Program, device: Device) -> None:
    """Raises unless an item gets the same answer alone. Planning has left one leading axis at most."""
    for axis in () if program.autoregressive else axes_of(program.inputs).values():
        count = axis.at_most(max(_ITEMS, 1 + axis.step))
        arrays, together = answerable(model, feeds.sample(interface(program), {axis.name: count}))
        batched = [spec.name for spec in program.inputs if axis in spec.shape]
        places = [shape(node).index(program.symbol(axis.name)) for node in program.outputs]
        for item in (0, count - 1):
            alone = eager(model, arrays | {name: arrays[name][item : item + 1] for name in batched})
            for found, whole, place in zip(alone, together, places, strict=True):
                expected = np.take(whole, [item], place)
                if (
                    found.size != expected.size
                    or error_of(found.reshape(expected.shape), expected) > TOLERANCE
                ):
                    raise not_static(device, axis)
