"""Random graphs, cut at every legal place, against eager PyTorch."""

from itertools import pairwise

import numpy as np
import onnxruntime
import torch
import zoo
from harness import assert_close, eager, target_with
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from qplan.backends.onnx import emitter as onnx
from qplan.data.inputs import parse_inputs
from qplan.passes.canonical import canonicalise
from qplan.passes.layers import find_layers
from qplan.passes.lower import lower_stage
from qplan.passes.tasks import Forward
from qplan.passes.trace import trace


def _through_a_view(y, other):
    y[:, 1:4] += other[:, :3]
    return y


def _into_the_other(y, other):
    """Changes a value that an earlier layer made, and that may already have been read or returned."""
    other.view(-1, 2, 3).mul_(0.5)
    return y - other


def _by_column(y, other):
    y[:, -2] = other[:, 0]
    return y


JOINS = [
    torch.add,
    lambda y, other: y.mul_(other.tanh()),
    lambda y, _: y.relu_(),
    lambda y, other: y - other.mean(0),
    lambda y, other: torch.cat([y[:, :2], other[:, 2:]], 1),
    *(_through_a_view, _into_the_other, _by_column),
]


class RandomGraph(zoo.Net):
    """Each step branches off one earlier value and joins another. Linears are shared, and two are tied."""

    def __init__(self, steps, outputs):
        super().__init__(**{f"f{index}": torch.nn.Linear(6, 6) for index in range(4)})
        self.f3.weight = self.f0.weight
        self.steps, self.outputs = steps, outputs

    def forward(self, x):
        values, total = [x * 2], x
        for linear, join, source, other in self.steps:
            y = getattr(self, f"f{linear}")(values[-1 - source % len(values)])
            values.append(JOINS[join](y, values[-1 - other % len(values)]))
            total = total + values[-1]
        return total, *(values[index % len(values)] for index in self.outputs)


STEPS = st.tuples(st.integers(0, 3), st.integers(0, len(JOINS) - 1), st.integers(0, 2), st.integers(0, 5))


@settings(max_examples=20, phases=[Phase.generate])  # shrinking would trace for minutes
@given(st.lists(STEPS, min_size=2, max_size=7), st.lists(st.integers(0, 7), max_size=2))
def test_cutting_at_every_legal_place_changes_nothing(tmp_path_factory, steps, outputs):
    module, folder = RandomGraph(steps, outputs), tmp_path_factory.mktemp("stages")
    program = canonicalise(
        trace(Forward("net", module, module, parse_inputs(["x=float32[batch:1..8,6]"], "")))
    )
    layers = find_layers(program)
    if all(source == 0 for _, _, source, _ in steps):  # branches off one value may share a product
        assert len(layers) >= 1 + sum(a[0] != b[0] for a, b in pairwise(steps))

    x = np.random.default_rng(0).standard_normal((5, 6), np.float32)
    live, device = {"in.x": x}, target_with().devices["ort"]
    for index, layer in enumerate(layers):
        artifact = onnx.emit(lower_stage(program, layers, index, index + 1, f"s{index}"), device, folder)
        session = onnxruntime.InferenceSession(folder / artifact.file)
        results = session.run(None, {value.name: live[value.name] for value in session.get_inputs()})
        live |= {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}
        carried = {f"cut.{node.name}" for node in layer.live_after}  # and so charged to the link
        live = {name: array for name, array in live.items() if name in carried or not name.startswith("cut.")}
    for name, expected in zip(program.output_names, eager(module, x), strict=True):
        assert_close(live[f"out.{name}"], expected)
