"""A whole back end in one file, on onnx's reference evaluator: a spec, an emitter and an engine.

It has no kernel for cached attention, so qplan spells that out and the runtime holds the cache.
"""

import contextlib
import dataclasses
import inspect
import json
import sys
import types

import numpy as np
import onnx
import pytest
from harness import plant

from qplan.backends import BACKENDS
from qplan.backends.common import plain_onnx
from qplan.backends.common.expansion import Expansion, operands
from qplan.data.backend import BackendSpec
from qplan.data.stage import DOMAIN, Artifact, dims_of
from qplan.runtime import engines

# The spec. In the source, it would be backends/toy/__init__.py.

SPEC = BackendSpec("toy", "Toy", __name__, packages=("onnx",), modules=("onnx",), devices={"cpu": "numpy"})

# The emitter: backends/toy/emitter.py.


def check(device):
    """It runs anywhere."""


def with_checks(stage):
    return stage


def attends(stage, device):
    return False


def emit(stage, device, folder):
    stage = dataclasses.replace(stage, quantised={})  # each weight holds the floats that it stands for
    plain_onnx.expand(Expansion(stage, {**plain_onnx.RULES, "Linear": _linear, "Attention": _attention}))
    stage.graph.opset_imports.pop(DOMAIN, None)
    plain_onnx.save(stage.graph, folder / f"{stage.name}.onnx")
    return Artifact(f"{stage.name}.onnx", (f"onnx=={onnx.__version__}",))


def emit_graphs(name, graphs, device, folder):
    return [emit(graph, device, folder) for graph in graphs]


def _linear(e, node):
    x, weight, bias = operands(node, 3)
    y = e.op("MatMul", x, e.op("Transpose", weight))
    return y if bias is None else e.op("Add", y, bias)


def _attention(e, node):
    *parts, bias = operands(node, 4)
    heads, scale = node.attributes["heads"].as_int(), node.attributes.get_float("scale")
    q, k, v = (e.split_heads(part, heads, int(dims_of(part)[2]) // heads) for part in parts)
    scores = e.op(
        "MatMul", e.op("Mul", q, e.constant(scale, np.float32)), e.op("Transpose", k, perm=[0, 1, 3, 2])
    )
    weights = e.op("Softmax", scores if bias is None else e.op("Add", scores, bias), axis=-1)
    return e.merge_heads(e.op("MatMul", weights, v))


# The engine: runtime/engines/toy.py. It runs in the bundle's process, so it uses nothing from above.


def engine_spec():
    import numpy as np
    import onnx
    from onnx.reference import ReferenceEvaluator

    from .base import Engine
    from .spec import EngineSpec

    class ToyEngine(Engine):
        def __init__(self, stage, file, slots, max_context):
            super().__init__(stage, slots, max_context)
            self._evaluator = ReferenceEvaluator(onnx.load(file))

        def _run(self, inputs, chunks):
            with np.errstate(all="ignore"):
                outputs = self._evaluator.run(None, inputs)
            return dict(zip(self._evaluator.output_names, map(np.array, outputs), strict=True))

    return EngineSpec("onnx", "numpy", lambda stage: ToyEngine)


ENGINE = f"{inspect.getsource(engine_spec)}\n\nSPEC = engine_spec()\n"


@contextlib.contextmanager
def engine_installed():
    """As if its engine's file were in the runtime that this process has imported."""
    module = types.ModuleType(f"{engines.__name__}.toy")
    module.__package__ = engines.__name__
    exec(ENGINE, vars(module))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        yield


@contextlib.contextmanager
def registered(folder, spec=SPEC):
    """Yields a target whose device `toy` has it."""
    with pytest.MonkeyPatch.context() as patch, engine_installed():
        patch.setitem(BACKENDS, spec.name, spec)  # the one registration
        plant(patch, "engines/toy.py", ENGINE)  # a file under tests/ is not copied with the runtime
        device = {"backend": "toy", "peak_flops": "1 GFLOP/s", "bandwidth": "1 GB/s", "memory": "4 GiB"}
        (folder / "toy.yaml").write_text(json.dumps({"devices": {"toy": device}}))
        yield folder / "toy.yaml"
