"""Emits OpenVINO IR: a stateful model, in the form that its plug-ins fuse into one attention kernel.

Each cache `i` is the variables `cache.i.key` and `cache.i.value`, [1, kv_heads, length, head size]. They only
grow; the inputs `mask.WINDOW`, [1, 1, tokens, length], say which of their rows each new token sees. The
input `input_ids` holds the tokens' positions. Where it can, the engine pages the cache as it loads the model.
"""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import onnx_ir as ir
import openvino as ov
import openvino.opset13 as ops
from openvino.frontend import FrontEndManager, OpConversionFailure
from openvino.frontend.onnx import ConversionExtension
from openvino.op.util import Variable, VariableInfo
from openvino.utils.node_factory import NodeFactory
from openvino.utils.types import as_nodes

from qplan.backends.common import integers, plain_onnx, quantised_weights
from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.backends.openvino import experts, floats, limits, recurrent_state
from qplan.data.formats import GROUP
from qplan.data.stage import DOMAIN, Artifact, Cache, StageGraph, StandIn, dims_of
from qplan.data.target import Device
from qplan.errors import QplanError

_TYPES = {"fp32": "f32", "fp16": "f16", "int8": "u8"}
_HEAD_MULTIPLE = 16  # over an 8-bit cache, its attention gives wrong results for some other head sizes


def check(device: Device) -> None:
    """AUTO and HETERO would move work to another device without saying so."""
    if not re.fullmatch(r"CPU|[GN]PU(\.[0-9]{1,4})?", device.runs_on):
        raise QplanError(
            f"{device.place}: {device.runs_on} is not one of OpenVINO's devices;"
            " set runs_on to CPU, GPU, NPU, or one such as GPU.1"
        )


def with_checks(stage: StageGraph) -> StageGraph:
    return limits.with_checks(stage)


def attends(stage: StageGraph, device: Device) -> bool:
    return True


def emit(stage: StageGraph, device: Device, folder: Path) -> Artifact:
    # Paged attention has no soft cap, needs SVE on Arm, and off the CPU has its cache on the device.
    on_x86 = device.on_cpu and device.family == "x86_64"
    paged = on_x86 and {cache.softcap for cache in stage.caches} == {None}
    sizes = [_stored_size(stage, cache) for cache in stage.caches]
    options = {"engine": "paged" if paged else None, "stored_head_sizes": sizes}
    artifact, _ = _write(stage.name, [stage], device, folder)
    return dataclasses.replace(artifact, options={**artifact.options, **options})


def emit_graphs(name: str, graphs: Sequence[StageGraph], device: Device, folder: Path) -> list[Artifact]:
    """An IR has one weights file, so they stand side by side in one IR, for the engine to take apart."""
    whole, counts = _write(name, graphs, device, folder)
    spans = zip(*(pairwise([0, *accumulate(side)]) for side in zip(*counts, strict=True)), strict=True)
    return [dataclasses.replace(whole, options={**whole.options, "graph": span}) for span in spans]


def _write(
    name: str, stages: Sequence[StageGraph], device: Device, folder: Path
) -> tuple[Artifact, list[tuple[int, int]]]:
    """Also returns how many of the parameters and results are each stage's."""
    sinks: list[ov.Node] = []
    unfused = {"SNIPPETS_MODE": "DISABLE"} if any(_fuses_wrongly(x) or _has_fmod(x) for x in stages) else {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        models = [_convert(stage, sinks, Path(scratch)) for stage in stages]
        for stage, part in zip(stages, models, strict=True) if stages[1:] else ():  # names must be unique
            for port in (port for node in part.get_ordered_ops() for port in node.outputs()):
                port.get_tensor().set_names({f"{stage.name}/{own}" for own in port.get_names()})
        results = [result for model in models for result in model.get_results()]
        model = ov.Model(results, sinks, [item for model in models for item in model.get_parameters()], name)
        if device.static_shapes and model.is_dynamic():
            raise QplanError("a shape in them depends on the data; put them on a device with dynamic shapes")
        _name_nodes(model)
        _stabilise_sorts(model)
        ov.save_model(model, folder / f"{name}.xml", compress_to_fp16=False)
    formats = {weight.format for stage in stages for weight in stage.quantised.values()}
    if not all(each.integer for each in formats):
        _keep_halves(folder / f"{name}.xml")

    def options(runs_on: str) -> dict[str, object]:
        properties = _properties(stages[0], runs_on, rounds=any(each.integer for each in formats))
        return {"properties": properties | (unfused if runs_on == "CPU" else {})}

    stand_in = None if _runs_here(device) else StandIn("same file on the CPU", "CPU", options("CPU"))
    release = ov.__version__.partition("-")[0]
    needs, tools = (f"openvino~={release}",), {"openvino": release}
    artifact = Artifact(f"{name}.xml", needs, options(device.runs_on), stand_in, tools=tools)
    return artifact, [(len(model.get_parameters()), len(model.get_results())) for model in models]


def _fuses_wrongly(stage: StageGraph) -> bool:
    """If an unmasked attention first runs with one key, OpenVINO 2026.5 gets later, longer runs wrong."""
    softmaxes = [(node.outputs[0], -1) for node in stage.graph if node.op_type == "Softmax"]
    unmasked = [(n.inputs[1], 1) for n in stage.graph if n.op_type == "Attention" and not n.inputs[3:]]
    return any(x and x.shape and not isinstance(x.shape[axis], int) for x, axis in (*softmaxes, *unmasked))


def _has_fmod(stage: StageGraph) -> bool:
    """Its exact form is so long that a fused kernel runs out of registers."""
    return any(node.op_type == "Mod" and node.attributes.get_int("fmod") for node in stage.graph)


def _runs_here(device: Device) -> bool:
    if device.runs_on == "CPU":
        return True
    found = ov.Core().available_devices
    return device.runs_on in (*found, *(name.partition(".")[0] for name in found))


def _convert(stage: StageGraph, sinks: list[ov.Node], scratch: Path) -> Any:
    rules: dict[str, Rule] = {
        **plain_onnx.RULES,
        **floats.rules(stage.graph),
        "Linear": lambda e, node: integers.openvino_matmul(e, node) or _linear(e, node),
        "Gather": _gather,
        "Conv": integers.openvino_matmul,
        "Attention": _attention,
        "CachedAttention": _cached_attention,
        **recurrent_state.RULES,
        **experts.rules(),
    }
    expansion = Expansion(stage, rules)
    plain_onnx.expand(expansion)
    _spell_out_empties(expansion)
    frontend = FrontEndManager().load_by_framework("onnx")
    for name, convert in {
        "Linear": _convert_linear,
        "HeadsAttention": _convert_attention,
        "StatefulAttention": lambda node: _convert_stateful_attention(node, stage, sinks),
        **recurrent_state.CONVERSIONS,
        **experts.CONVERSIONS,
    }.items():
        frontend.add_extension(ConversionExtension(name, DOMAIN, convert))
    plain_onnx.save(stage.graph, scratch / f"{stage.name}.onnx")
    try:
        return frontend.convert(frontend.load(str(scratch / f"{stage.name}.onnx")))
    except OpConversionFailure as error:
        named = (node for node in stage.graph if re.search(rf"\b{node.op_type}-\d", str(error)))
        if (node := next((node for node in named if "origin" in node.meta), None)) is None:
            raise
        raise QplanError(
            f"OpenVINO cannot convert the operator {node.op_type}, from {node.meta['origin']};"
            " put its layer on an onnx or tvm device"
        ) from error


def _spell_out_empties(e: Expansion) -> None:
    """Its reader takes a constant with no elements for a scalar."""
    for constant in e.stage.graph.initializers.values():
        if constant.dtype is not None and 0 in (dims := dims_of(constant)):
            for reader, index in constant.uses():
                e.anchor = reader
                empty = e.op("Expand", e.constant(0, constant.dtype.numpy().type), e.constant(dims))
                reader.replace_input_with(index, empty)


def _stored_size(stage: StageGraph, cache: Cache) -> int:
    return cache.head_size + (-cache.head_size % _HEAD_MULTIPLE if stage.cache_precision == "int8" else 0)


def _properties(stage: StageGraph, runs_on: str, rounds: bool) -> dict[str, str]:
    """By default these would compute in 16 bits, keep an 8-bit cache and quantise activations."""
    if runs_on.startswith("NPU"):  # it computes in fp16, and refuses keys that its driver does not know
        return {}
    return {
        "INFERENCE_PRECISION_HINT": "f32" if runs_on == "CPU" else _TYPES[stage.arithmetic],
        "KV_CACHE_PRECISION": _TYPES[stage.cache_precision],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(GROUP if rounds else 0),
        # Its default rounds a whole block of keys again whenever one is added, also one that is then rewound.
        **({"KEY_CACHE_QUANT_MODE": "BY_TOKEN"} if stage.cache_precision == "int8" else {}),
    }


def _name_nodes(model: Any) -> None:
    """Its own names count every node of the process."""
    for index, node in enumerate(model.get_ordered_ops()):
        if (kind := node.get_type_name()) not in ("Parameter", "Result"):
            node.set_friendly_name(f"{kind}_{index}")


def _stabilise_sorts(model: Any) -> None:
    """A top-k of a whole row is a sort, which keeps equal values in their order."""
    for node in model.get_ops():
        if node.get_type_name() == "TopK" and node.output(1).get_target_inputs():
            axis = node.get_attributes()["axis"]
            length, count = (port.get_partial_shape()[axis] for port in (node.input(0), node.output(0)))
            if count.is_dynamic or length == count:
                node.set_attribute("stable", True)


def _keep_halves(path: Path) -> None:
    """OpenVINO widens a 16-bit weight on loading, unless its Convert has a mark that Python cannot set."""
    tree = ElementTree.parse(path)
    converts = "layers/layer[@type='Convert']/input/port[@precision='{}']/../.."
    for layer in (layer for name in ("FP16", "BF16") for layer in tree.iterfind(converts.format(name))):
        if (marks := layer.find("rt_info")) is None:
            marks = ElementTree.SubElement(layer, "rt_info")
        ElementTree.SubElement(marks, "attribute", name="decompression", version="0")
    tree.write(path)


def _linear(e: Expansion, node: ir.Node) -> ir.Value | None:
    """Pads the input to whole groups: a weight that had to be trimmed would be widened on loading."""
    x, weight, bias = operands(node, 3)
    form = e.stage.quantised.get(weight)
    if form is None or not form.format.integer:
        return None
    if extra := quantised_weights.padded_columns(form) - form.shape[1]:
        x = e.op("Pad", x, e.constant([0] * (2 * len(dims_of(x)) - 1) + [extra]))
    if (partner := _partner(e, node)) is None:
        return e.op(
            f"{DOMAIN}.Linear", x, quantised_weights.matrix(e, weight), *([] if bias is None else [bias])
        )
    both = e.op(f"{DOMAIN}.Linear", x, quantised_weights.matrix(e, weight, operands(partner, 2)[1]))
    gate, up = e.node("Split", [both], {"axis": -1, "num_outputs": 2}, 2)
    up.type, up.shape = partner.outputs[0].type, partner.outputs[0].shape
    partner.outputs[0].replace_all_uses_with(up)
    return gate


def _partner(e: Expansion, gate: ir.Node) -> ir.Node | None:
    """The other matmul of a gated MLP. One matmul for both is faster than a gate with its activation."""

    def layout(node: ir.Node) -> object:
        x, weight, bias = operands(node, 3)
        form = e.stage.quantised.get(weight)
        return (x, form.precision, form.shape, form.group) if form and bias is None else node

    x, weight = operands(gate, 2)[:2]
    gated = [reader.op_type for reader in gate.outputs[0].consumers()] == ["Activation"]
    if not gated or e.stage.quantised[weight].group % 2:  # 4-bit rows would not end on a byte
        return None
    others = (node for node in x.consumers() if node.op_type == "Linear" and node is not gate)
    return next((node for node in others if node.outputs[0].uses() and layout(node) == layout(gate)), None)


def _gather(e: Expansion, node: ir.Node) -> ir.Value | None:
    """Trims the rows and not the table, for the same reason."""
    table, indices = operands(node, 2)
    if not quantised_weights.looks_up_rows(e, node) or not quantised_weights.is_integer(e, table):
        return None
    return quantised_weights.trimmed(
        e, e.op("Gather", quantised_weights.matrix(e, table), indices), e.stage.quantised[table]
    )


def _attention(e: Expansion, node: ir.Node) -> ir.Value:
    *parts, bias = operands(node, 4)
    heads, scale = node.attributes["heads"].as_int(), node.attributes.get_float("scale")
    inputs = [e.split_heads(part, heads, int(dims_of(part)[2]) // heads) for part in parts]
    return e.merge_heads(
        e.op(f"{DOMAIN}.HeadsAttention", *inputs, *([] if bias is None else [bias]), scale=scale)
    )


def _cached_attention(e: Expansion, node: ir.Node) -> ir.Value:
    qkv, _, cos, sin, _, sinks = operands(node, 6)
    index, cache = e.cache(node)
    # The paging transformation moves the tokens to the batch axis, by reshaping the input of this name.
    positions = e.input("input_ids", ir.DataType.INT64, ["sequences", "new"])
    mask = e.input(f"mask.{cache.window or 0}", ir.DataType.FLOAT, [1, 1, "new", "length"])
    beams = e.input("beam_idx", ir.DataType.INT32, ["beams"])
    qkv = e.op("Reshape", qkv, e.op("Concat", e.op("Shape", positions), e.constant(dims_of(qkv)[2:]), axis=0))
    parts = plain_onnx.split_and_rotate(e, cache, qkv, positions, cos, sin)
    if extra := _stored_size(e.stage, cache) - cache.head_size:
        parts = [e.op("Pad", part, e.constant([0] * 7 + [extra])) for part in parts]
    y = e.op(
        "Transpose",
        e.op(f"{DOMAIN}.StatefulAttention", *parts, mask, beams, *filter(None, [sinks]), cache=index),
        perm=[0, 2, 1, 3],
    )
    if extra:
        y = e.op("Slice", y, *(e.constant([n]) for n in (0, cache.head_size, 3)))
    return e.op("Reshape", y, e.constant([1, -1, cache.heads * cache.head_size]))


def _inputs(node: Any) -> list[Any]:
    return [node.get_input(index) for index in range(node.get_input_size())]


def _convert_linear(node: Any) -> Any:
    x, weight, *bias = _inputs(node)
    y = ops.matmul(x, weight, False, True)
    return (ops.add(y, *bias) if bias else y).outputs()


def _convert_attention(node: Any) -> Any:
    q, k, v, *bias = _inputs(node)
    mask = bias[0] if bias else ops.constant(0, np.float32)
    scale = ops.constant(node.get_attribute("scale"), np.float32)
    return ops.scaled_dot_product_attention(q, k, v, mask, scale).outputs()


def _convert_stateful_attention(node: Any, stage: StageGraph, sinks: list[ov.Node]) -> Any:
    q, k, v, mask, beams, *sunk = _inputs(node)
    index = node.get_attribute("cache")
    cache = dataclasses.replace(stage.caches[index], head_size=_stored_size(stage, stage.caches[index]))
    k, v = (
        _append(new, f"cache.{index}.{part}", beams, cache, sinks) for new, part in ((k, "key"), (v, "value"))
    )
    scale = ops.constant(cache.scale, np.float32)
    if sunk:  # its Python function takes no sinks
        given = as_nodes(q, k, v, mask, scale, ops.reshape(sunk[0], [1, cache.heads, 1, 1], False))
        return NodeFactory("opset13").create("ScaledDotProductAttention", given, {"causal": False}).outputs()
    if cache.softcap is None:
        return ops.scaled_dot_product_attention(q, k, v, mask, scale).outputs()
    # The fused kernel has no soft cap.
    scores = ops.multiply(ops.matmul(q, k, False, True), np.float32(cache.scale / cache.softcap))
    scores = ops.add(ops.multiply(ops.tanh(scores), np.float32(cache.softcap)), mask)
    return ops.matmul(ops.softmax(scores, -1), v, False, False).outputs()


def _append(new: Any, name: str, beams: Any, cache: Cache, sinks: list[ov.Node]) -> Any:
    """The whole of one variable with `new` behind it, repeated for each query head."""
    info = VariableInfo()
    info.variable_id, info.data_type = name, ov.Type.f32
    info.data_shape = ov.PartialShape([-1, cache.kv_heads, -1, cache.head_size])
    variable = Variable(info)
    empty = ops.constant(np.zeros((1, cache.kv_heads, 0, cache.head_size), np.float32))
    # The fusion looks for beam search's gather, though there is one beam.
    whole = ops.concat([ops.gather(ops.read_value(empty, variable), beams, 0), new], 2)
    sinks.append(ops.assign(whole, variable))
    group = cache.heads // cache.kv_heads
    if group == 1:
        return whole
    repeated = ops.broadcast(
        ops.unsqueeze(whole, 2), np.array([1, 1, group, 1, 1]), broadcast_spec="BIDIRECTIONAL"
    )
    return ops.reshape(repeated, np.array([0, cache.heads, -1, cache.head_size]), True)
