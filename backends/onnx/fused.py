"""Rules for ONNX Runtime's own operators, which its CPU and CUDA providers have.

Each cache `i` is the inputs `past.i.key` and `past.i.value`, [sequences, kv_heads, max_context, stored size],
and the matching `present` outputs. The engine binds each pair to one buffer, so the update is in place.
"""

import onnx_ir as ir

from qplan.backends.common import integers, plain_onnx, quantised_weights
from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.backends.onnx import standard
from qplan.data.formats import GROUP
from qplan.data.stage import Cache

_HEAD_MULTIPLE = 8  # GroupQueryAttention takes no other head size
_ROPE_MULTIPLE = 16  # nor does it rotate any other
INT8_INPUTS = 4  # MatMulNBits' accuracy level. At the others, it widens 8-bit weights on every run


def stored_size(cache: Cache) -> int:
    return cache.head_size + -cache.head_size % _HEAD_MULTIPLE


def _linear(e: Expansion, node: ir.Node) -> ir.Value:
    x, weight, bias = operands(node, 3)
    if quantised_weights.is_integer(e, weight):
        return _integer_matmul(e, x, weight, bias, accuracy_level=INT8_INPUTS)
    # It takes the weight as PyTorch stores it, so a tied embedding shares the file.
    y = e.op("com.microsoft.FusedMatMul", x, weight, transB=1)
    return y if bias is None else e.op("Add", y, bias)


def _cuda_linear(e: Expansion, node: ir.Node) -> ir.Value:
    x, weight, bias = operands(node, 3)
    half = standard.in_halves(e, weight)
    x = quantised_weights.as_half(e, x) if half else x
    if quantised_weights.is_integer(e, weight):
        y = _integer_matmul(e, x, weight, None, half)
    else:
        y = e.op(
            "com.microsoft.FusedMatMul", x, quantised_weights.halves(e, weight) if half else weight, transB=1
        )
    y = quantised_weights.as_float(e, y) if half else y
    return y if bias is None else e.op("Add", y, bias)


def _integer_matmul(
    e: Expansion, x: ir.Value, weight: ir.Value, bias: ir.Value | None, half: bool = False, **more: int
) -> ir.Value:
    rows, columns = e.stage.quantised[weight].shape
    quants, scales, bits = blocks(e, weight)
    layout = {"N": rows, "K": columns, "bits": bits, "block_size": GROUP, **more}
    scales = scales if half else quantised_weights.as_float(e, scales)
    return e.op("com.microsoft.MatMulNBits", x, quants, scales, None, None, bias, **layout)


def _integer_rows(e: Expansion, node: ir.Node) -> ir.Value:
    table, indices = operands(node, 2)
    form = quantised_weights.in_blocks(e.stage.quantised[table])
    quants, scales, bits = blocks(e, table, lookup=True)
    layout = {"bits": bits, "block_size": GROUP, "gather_axis": 0, "quantize_axis": 1}
    rows = e.op(
        "com.microsoft.GatherBlockQuantized", quants, indices, quantised_weights.as_float(e, scales), **layout
    )
    return quantised_weights.trimmed(e, rows, form)


def blocks(e: Expansion, weight: ir.Value, lookup: bool = False) -> tuple[ir.Value, ir.Value, int]:
    """Unsigned values, fp16 scales and bits. Both shapes have the same bytes, so a tied table is one file."""
    form = quantised_weights.in_blocks(e.stage.quantised[weight])
    assert form.scales is not None
    bits, (rows, groups) = form.format.bits, form.scales.shape
    size = GROUP * bits // 8
    quants = quantised_weights.lazily(
        lambda: quantised_weights.packed(form, 1 << bits - 1),
        ir.DataType.UINT8,
        [rows, groups * size] if lookup else [rows, groups, size],
    )
    return (
        e.initializer(f"{weight.name}.{'table' if lookup else 'blocks'}", quants),
        e.initializer(f"{weight.name}.block_scales", ir.Tensor(form.scales)),
        bits,
    )


def _attention(e: Expansion, node: ir.Node) -> ir.Value:
    q, k, v, bias = operands(node, 4)
    heads, scale = node.attributes.get_int("heads"), node.attributes.get_float("scale")
    return e.op("com.microsoft.MultiHeadAttention", q, k, v, None, None, bias, num_heads=heads, scale=scale)


def last_positions(e: Expansion) -> ir.Value:
    return e.input("last_positions", ir.DataType.INT32, ["sequences"])


def _cached_attention(e: Expansion, node: ir.Node) -> ir.Value:
    qkv, _, cos, sin, _, sinks = operands(node, 6)
    index, cache = e.cache(node)
    size = stored_size(cache)
    if size != cache.head_size or (cos is not None and size % _ROPE_MULTIPLE):
        heads = e.op("Concat", *plain_onnx.split_and_rotate(e, cache, *operands(node, 4)), axis=1)
        qkv = e.merge_heads(e.op("Pad", heads, e.constant([0] * 7 + [size - cache.head_size])))
        cos = sin = None

    longest = e.input("longest", ir.DataType.INT32, [])
    state: list[int | str] = ["sequences", cache.kv_heads, "context", size]
    half = e.stage.cache_precision == "fp16"
    dtype = ir.DataType.FLOAT16 if half else ir.DataType.FLOAT
    past = [e.input(f"past.{index}.{part}", dtype, state) for part in ("key", "value")]
    if half:  # its inputs and its output have the type of its cache
        qkv, cos, sin, sinks = (x and e.op("Cast", x, to=int(dtype)) for x in (qkv, cos, sin, sinks))
    attributes = {
        "num_heads": cache.heads,
        "kv_num_heads": cache.kv_heads,
        "scale": cache.scale,
        "do_rotary": int(cos is not None),
        "local_window_size": cache.window or -1,
        "softcap": float(cache.softcap or 0),
    }
    inputs = [
        qkv,
        None,
        None,
        *past,
        last_positions(e),
        longest,
        cos,
        sin,
        *([None, None, sinks] if sinks else []),
    ]
    y, *present = e.node("com.microsoft.GroupQueryAttention", inputs, attributes, 3)
    for value, part in zip(present, ("key", "value"), strict=True):
        value.name, value.type, value.shape = f"present.{index}.{part}", past[0].type, ir.Shape(state)
        e.stage.graph.outputs.append(value)
    y = quantised_weights.as_float(e, y) if half else y
    if size == cache.head_size:
        return y
    y = e.op("Reshape", y, e.constant([0, 0, cache.heads, size]))
    y = e.op("Slice", y, *(e.constant([n]) for n in (0, cache.head_size, 3)))
    return e.op("Reshape", y, e.constant([0, 0, -1]))


CPU_RULES: dict[str, Rule] = {
    **plain_onnx.RULES,
    "Linear": _linear,
    "Gather": standard.lookup(_integer_rows),
    "Conv": integers.onnx_convolution,
    "Attention": _attention,
    "CachedAttention": _cached_attention,
}
CUDA_RULES: dict[str, Rule] = {
    **CPU_RULES,
    "Linear": _cuda_linear,
    "Conv": standard.convolution,
    "RMSNormalization": standard.rms_norm,
}
