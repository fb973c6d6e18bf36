"""Cached attention in plain operators, for a device that has no kernel for it. The engine holds the cache.

Each cache `i` becomes the inputs `past.i.key` and `past.i.value`, and the outputs `new.i.key` and
`new.i.value`, [tokens, kv_heads, head size]. The inputs `mask.WINDOW.GROUP` are added to the scores. They
have a row for each query head of a group within each token, and columns for the past and then the new tokens.
Where there is a bias, the input `distances` has that shape too, and says how far back each column is.

A fixed past is [kv_heads, rows, head size], with rows for the context or for a window's ring, and is read
where it lies. A growing one is [past, kv_heads, head size], so that it is the front of one buffer, with the
new rows straight behind it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qplan.backends.common.expansion import Expansion, operands
from qplan.data.stage import Cache, StageGraph, dims_of

_PARTS = ("key", "value")


def expose_caches(stage: StageGraph, fixed: bool) -> StageGraph:
    """Consumes the graph. Every new value has a shape, as TVM needs."""
    Expansion(stage, {"CachedAttention": functools.partial(_attend, fixed=fixed)}).replace_nodes()
    return dataclasses.replace(stage, caches=())


def _attend(e: Expansion, node: ir.Node, fixed: bool) -> ir.Value:
    index, cache = e.cache(node)
    kv_heads, size, group = cache.kv_heads, cache.head_size, cache.heads // cache.kv_heads
    q, *new = _rotated(e, cache, *operands(node, 4))
    # A KV head meets all of its query heads in one matmul, and so is never repeated.
    q = _transposed(e, _reshaped(e, q, ["tokens", kv_heads, group * size]), 1, 0, 2)
    q = _reshaped(e, q, [kv_heads, f"{group} * tokens", size])
    q = _alike(e, "Mul", q, e.constant(cache.scale, np.float32))
    length = (cache.capacity or e.stage.max_context) if fixed else None
    keys, values = (
        _pieces(e, f"{index}.{part}", rows, length) for part, rows in zip(_PARTS, new, strict=True)
    )

    widths = [dims_of(piece)[1] for piece in keys]
    shape = [*dims_of(q)[:2], " + ".join(map(str, widths))]
    partial_scores = [_matmul(e, q, _transposed(e, piece, 0, 2, 1)) for piece in keys]
    scores = _typed(e.op("Concat", *partial_scores, axis=2), shape) if fixed else partial_scores[0]
    if cache.softcap:
        scores = _alike(e, "Tanh", _alike(e, "Mul", scores, e.constant(1 / cache.softcap, np.float32)))
        scores = _alike(e, "Mul", scores, e.constant(cache.softcap, np.float32))
    *_, table, sinks = operands(node, 6)
    if table is not None:
        distances = e.input("distances", ir.DataType.INT64, shape[1:])
        scores = _alike(e, "Add", scores, _typed(e.op("Gather", table, distances, axis=1), shape))
    mask = e.input(f"mask.{cache.window or 0}.{group}", ir.DataType.FLOAT, shape[1:])
    weights = _softmax(e, _alike(e, "Add", scores, mask), sinks, group)
    if fixed:
        shares = e.node("Split", [weights, e.op("qplan.Sizes", dims=[*map(str, widths)])], {"axis": 2}, 2)
        typed = (_typed(share, [*shape[:2], width]) for share, width in zip(shares, widths, strict=True))
        y = _alike(e, "Add", *map(functools.partial(_matmul, e), typed, values))
    else:
        y = _matmul(e, weights, values[0])
    y = _transposed(e, _reshaped(e, y, [kv_heads, "tokens", group * size]), 1, 0, 2)
    return _reshaped(e, y, [1, "tokens", cache.heads * size])


def _softmax(e: Expansion, scores: ir.Value, sinks: ir.Value | None, group: int) -> ir.Value:
    """Over the last axis of [kv_heads, group * tokens, keys]. A sink takes its share, and is left out."""
    if sinks is None:
        return _alike(e, "Softmax", scores, axis=2)
    kv_heads, rows, _ = dims_of(scores)

    def of_rows(op_type: str, x: ir.Value) -> ir.Value:
        return _typed(e.op(op_type, x, e.constant([2])), [kv_heads, rows, 1])

    by_head = _reshaped(e, of_rows("ReduceMax", scores), [kv_heads, "tokens", group])
    sinks = _reshaped(e, sinks, [kv_heads, 1, group])
    top = _alike(e, "Max", by_head, sinks)
    sunk = _alike(e, "Exp", _typed(e.op("Sub", sinks, top), dims_of(top)))
    top, sunk = (_reshaped(e, x, [kv_heads, rows, 1]) for x in (top, sunk))
    weights = _alike(e, "Exp", _alike(e, "Sub", scores, top))
    return _alike(e, "Div", weights, _alike(e, "Add", of_rows("ReduceSum", weights), sunk))


def _rotated(
    e: Expansion, cache: Cache, qkv: ir.Value, positions: ir.Value, *tables: ir.Value | None
) -> list[ir.Value]:
    """q, k and v as [tokens, heads, head size], with rope applied."""
    heads, kv_heads, half = cache.heads, cache.kv_heads, cache.head_size // 2
    x = _reshaped(e, qkv, ["tokens", heads + 2 * kv_heads, cache.head_size])
    if tables[0] is None:
        return _split(e, x, 1, heads, kv_heads, kv_heads)
    rows = (_typed(e.op("Gather", table, positions, axis=0), [1, "tokens", half]) for table in tables)
    cos, sin = (_reshaped(e, row, ["tokens", 1, half]) for row in rows)
    x, v = _split(e, x, 1, heads + kv_heads, kv_heads)
    first, second = _split(e, x, 2, half, half)
    turned = [
        _alike(e, sign, _alike(e, "Mul", own, cos), _alike(e, "Mul", other, sin))
        for sign, own, other in (("Sub", first, second), ("Add", second, first))
    ]
    return [*_split(e, _typed(e.op("Concat", *turned, axis=2), dims_of(x)), 1, heads, kv_heads), v]


def _pieces(e: Expansion, name: str, new: ir.Value, length: int | None) -> list[ir.Value]:
    """All the keys or values, in one or two runs of [kv_heads, rows, head size]. `length` fixes the past."""
    _, kv_heads, size = dims_of(new)
    half = e.stage.cache_precision == "fp16"
    dtype = ir.DataType.FLOAT16 if half else ir.DataType.FLOAT
    shape = [kv_heads, length, size] if length else ["past", kv_heads, size]
    past = e.input(f"past.{name}", dtype, shape)
    stored = e.op("Cast", new, to=int(dtype)) if half else e.op("Identity", new)
    stored.name = f"new.{name}"
    e.stage.graph.outputs.append(_typed(stored, dims_of(new), dtype))
    if half:  # a token sees its own rows as later ones will
        past, new = (_alike(e, "Cast", rows, to=int(ir.DataType.FLOAT)) for rows in (past, stored))
    if length:
        return [past, _transposed(e, new, 1, 0, 2)]
    whole = _typed(e.op("Concat", past, new, axis=0), ["past + tokens", kv_heads, size])
    return [_transposed(e, whole, 1, 0, 2)]


def _typed(value: ir.Value, dims: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
    value.dtype, value.shape = dtype, ir.Shape(dims)
    return value


def _alike(e: Expansion, op_type: str, x: ir.Value, *others: ir.Value, **attributes: Any) -> ir.Value:
    return _typed(e.op(op_type, x, *others, **attributes), dims_of(x))


def _reshaped(e: Expansion, x: ir.Value, dims: Sequence[int | str]) -> ir.Value:
    return _typed(e.op("Reshape", x, e.constant([-1 if isinstance(d, str) else d for d in dims])), dims)


def _transposed(e: Expansion, x: ir.Value, *order: int) -> ir.Value:
    return _typed(e.op("Transpose", x, perm=order), [dims_of(x)[axis] for axis in order])


def _matmul(e: Expansion, a: ir.Value, b: ir.Value) -> ir.Value:
    return _typed(e.op("MatMul", a, b), [*dims_of(a)[:2], dims_of(b)[2]])


def _split(e: Expansion, x: ir.Value, axis: int, *sizes: int) -> list[ir.Value]:
    parts, dims = e.node("Split", [x, e.constant(sizes)], {"axis": axis}, len(sizes)), dims_of(x)
    return [
        _typed(part, [*dims[:axis], size, *dims[axis + 1 :]]) for part, size in zip(parts, sizes, strict=True)
    ]
