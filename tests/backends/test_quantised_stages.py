"""Stage graphs built by hand, with operands that no engine has to round, so that results must be exact."""

import collections

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, assert_close, target_with

from qplan.backends import emitter_for
from qplan.data.formats import FORMATS, GROUP
from qplan.data.stage import DOMAIN, OPSET, StageGraph, dims_of, dtype_of
from qplan.data.weights import ROW_QUANT_RANGE, QuantisedWeight
from qplan.runtime.engines import open_engine
from qplan.runtime.format import manifest

every_backend = pytest.mark.parametrize("backend", DEVICES)
BITS = {"fp16": 16, "int8": 8.5, "int4": 4.5}


class Sketch:
    def __init__(self):
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, DOMAIN: 1}, name="s")
        self.quantised, self.feeds = {}, {}

    def input(self, array):
        self.feeds[name := f"in.{len(self.feeds)}"] = array
        self.graph.inputs.append(ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape))
        return self.graph.inputs[-1]

    def constant(self, array):
        name = f"w.{len(self.graph.initializers)}"
        tensor = ir.Tensor(np.asarray(array), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def weight(self, quantised, shape=None):
        value = self.constant(quantised.widen().reshape(shape or quantised.quants.shape))
        self.quantised[value] = quantised
        return value

    def op(self, op_type, shape, *inputs, dtype=ir.DataType.FLOAT, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        self.graph.append(node := ir.node(op_type, inputs, attributes, domain=domain))
        node.outputs[0].dtype, node.outputs[0].shape = dtype, ir.Shape(shape)
        return node.outputs[0]

    def rounded(self, x, step, zero):
        grid = self.constant(np.float32(step)), self.constant(np.uint8(zero))
        quants = self.op("QuantizeLinear", dims_of(x), x, *grid, dtype=ir.DataType.UINT8)
        return self.op("DequantizeLinear", dims_of(x), quants, *grid)

    def run(self, backend, folder, *results):
        for index, result in enumerate(results):
            self.graph.outputs.append(self.op("Identity", dims_of(result), result))
            self.graph.outputs[-1].name = f"out.{index}"
        sides = [
            [manifest.Tensor(value.name, dtype_of(value), dims_of(value)) for value in side]
            for side in (self.graph.inputs, self.graph.outputs)
        ]
        device = target_with().devices[DEVICES[backend]]
        artifact = emitter_for(device).emit(
            StageGraph("s", self.graph, quantised=self.quantised), device, folder
        )
        stage = manifest.StageEntry(
            name="s",
            device=device.name,
            backend=backend,
            runs_on=device.runs_on,
            threads=2,
            file=artifact.file,
            inputs=sides[0],
            outputs=sides[1],
            caches=[],
            options=artifact.options,
        )
        self.engine = open_engine(stage, folder, 1, 0)
        return list(self.engine.step(self.feeds).values())

    def openvino_nodes(self):
        return [
            (node.get_rt_info()["layerType"].astype(str), node)
            for node in self.engine._model.model.get_runtime_model().get_ops()
        ]


def matrix(precision, rows, columns, group=GROUP, largest=127):
    """Scales of both signs and of zero, and a row of the least code and one of the greatest."""
    rng = np.random.default_rng(rows * columns)
    if precision == "fp16":
        return QuantisedWeight(precision, rng.standard_normal((rows, columns)).astype(np.float16))
    low, high = np.clip(FORMATS[precision].limits, -largest, largest)
    quants = rng.integers(low, high + 1, (rows, columns), np.int8)
    quants[0], quants[1] = low, high
    shape = (rows, -(-columns // group))
    scales = (rng.choice([-1, 1], shape) * rng.uniform(0.5, 1, shape) / high).astype(np.float16)
    scales[2, 0] = 0
    return QuantisedWeight(precision, quants, scales, group)


def whole_numbers(rows, columns):
    """With 127 in every group, so that rounding to 8 bits changes nothing. One row is the worst for sums."""
    x = np.random.default_rng(0).integers(-127, 128, (1, rows, columns)).astype(np.float32)
    x[..., ::GROUP] = x[:, -1] = 127
    return x


def matmul_tolerance(backend, precision):
    """The exception: TVM rounds any input of an fp16 product to 16 bits, by half of what fp16 itself may."""
    return 2**-12 if (backend, precision) == ("tvm", "fp16") else 1e-4


@every_backend
@pytest.mark.parametrize("tokens", [1, 9])
def test_one_stage_mixes_precisions_and_odd_widths(backend, tokens, tmp_path):
    s, results, expected = Sketch(), [], []
    forms = [matrix(p, *shape) for p in BITS for shape in ((5, 7), (33, 45), (48, 96))]
    for form in (*forms, matrix("int8", 9, 45, group=45)):
        (rows, columns), wide = form.quants.shape, form.widen()
        x, bias, ids = (
            whole_numbers(tokens, columns),
            np.arange(rows, dtype=np.float32),
            np.array([[4, 0, 2]]),
        )
        weight = s.weight(form)
        results += [
            s.op("qplan.Linear", [1, tokens, rows], s.input(x), weight, s.constant(bias)),
            s.op("Gather", [1, 3, columns], weight, s.input(ids), axis=0),
            s.op("Mul", [1, rows, columns], s.input(x[:, :1]), weight),
        ]
        product = x @ wide.T + bias, matmul_tolerance(backend, form.precision)
        expected += [product, (wide[ids],), (x[:, :1] * wide,)]
    for found, answer in zip(s.run(backend, tmp_path, *results), expected, strict=True):
        assert_close(found, *answer)


@every_backend
@pytest.mark.parametrize("precision", BITS)
def test_a_tied_table_is_stored_narrow_and_once(backend, precision, tmp_path):
    s, form, ids = Sketch(), matrix(precision, 8192, 256), np.array([[8191, 3]])
    table, x = s.weight(form), whole_numbers(2, 256)
    logits = s.op("qplan.Linear", [1, 2, 8192], s.input(x), table)
    found = s.run(backend, tmp_path, logits, s.op("Gather", [1, 2, 256], table, s.input(ids), axis=0))
    assert_close(found[0], x @ form.widen().T, matmul_tolerance(backend, precision))
    assert_close(found[1], form.widen()[ids])
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*.*") if path.suffix != ".so")
    assert 1 <= 8 * stored / form.quants.size / BITS[precision] < 1.15
    if backend == "openvino":
        large = {
            node.get_element_type().bitwidth
            for kind, node in s.openvino_nodes()
            if kind == "Const" and np.prod(node.get_output_shape(0)) >= form.quants.size
        }
        assert large == {int(BITS[precision])}


@every_backend
def test_integer_convolutions_run_on_integers_and_do_not_saturate(backend, tmp_path):
    """Quantised results after a relu, a clamp and nothing, and one that stays float."""
    s, shape = Sketch(), [1, 32, 6, 6]
    x = np.random.default_rng(0).integers(-3, 253, shape).astype(np.float32) / 64
    x[..., :3, :] = 252 / 64
    form, bias = matrix("int8", 32, 288, 288, ROW_QUANT_RANGE[1]), np.linspace(-9, 9, 32, dtype=np.float32)
    form.scales[3] = 6e-8  # its bias is more units of the accumulator than 32 bits hold
    source, geometry = s.rounded(s.input(x), 1 / 64, 3), {"kernel_shape": [3, 3], "pads": [1] * 4}
    geometry |= {"strides": [1, 1], "dilations": [1, 1], "group": 1}
    sums = [
        s.op("Conv", shape, source, s.weight(form, (32, 32, 3, 3)), s.constant(bias + index), **geometry)
        for index in range(4)
    ]
    clamped = s.op("Clip", shape, sums[1], s.constant(np.float32(-8)), s.constant(np.float32(40)))
    results = [
        s.rounded(s.op("qplan.Activation", shape, sums[0], kind="relu"), 4, 0),
        s.rounded(clamped, 1, 100),
        s.rounded(sums[2], 8, 128),
        sums[3],
    ]
    found = s.run(backend, tmp_path, *results)
    y = F.conv2d(*map(torch.tensor, (x, form.widen().reshape(32, 32, 3, 3), bias)), padding=1).numpy()
    for result, answer, step in zip(
        found, (y.clip(0, 1020), (y + 1).clip(-8, 40), (y + 2).clip(-1024, 1016)), (4, 1, 8), strict=False
    ):
        np.testing.assert_allclose(result, answer, rtol=0, atol=0.51 * step)
    assert_close(found[3], y + 3)

    if backend == "onnx":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
        onnxruntime.InferenceSession(tmp_path / "s.onnx", options)
        nodes = onnx.load(tmp_path / "optimised.onnx", load_external_data=False).graph.node
        kinds = collections.Counter(node.op_type for node in nodes if "Conv" in node.op_type)
        assert kinds == {"QLinearConv": 3, "ConvInteger": 1}
    if backend == "openvino":
        convolutions = [node for kind, node in s.openvino_nodes() if kind == "Convolution"]
        assert {node.get_rt_info()["runtimePrecision"].astype(str) for node in convolutions} == {"u8"}
        assert len(convolutions) == 4
