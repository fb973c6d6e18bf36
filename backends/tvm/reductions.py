"""Sums, extremes and their places. TVM's own lose the digits of a long sum, and have no -inf."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx

from qplan.backends.tvm.arithmetic import dtype, equal, is_nan, is_one, tensors_of
from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels.builder import Expr, cast, index, view
from qplan.backends.tvm.rules import Rule

_MAGNITUDE = 0x7FFFFFFF
Reduction = Callable[[Any, Sequence[int], bool], Any]  # of a tensor, along these axes, keeping them or not


def rules(sums: str) -> dict[str, Rule]:
    """`sums`: the type in which float32 is added up."""
    along: dict[str, Reduction] = {
        "ReduceSum": functools.partial(_sum, sums, False),
        "ReduceMean": functools.partial(_sum, sums, True),
        "ReduceMax": functools.partial(_extreme, True),
        "ReduceMin": functools.partial(_extreme, False),
    }
    return {
        **{name: functools.partial(_reduce, reduction) for name, reduction in along.items()},
        "ArgMax": functools.partial(_place, True),
        "ArgMin": functools.partial(_place, False),
        "MaxPool": _max_pool,
        "InstanceNormalization": functools.partial(_instance_norm, sums),
    }


def _reduce(reduction: Reduction, f: Function, node: Any) -> Any:
    if (tensors := tensors_of(f, node)) is None or any(x and x.const_value is None for x in node.inputs[1:]):
        return None
    rank, named = tensors[0].ty.ndim, [x.const_value.numpy().tolist() for x in node.inputs[1:] if x]
    if not rank or (not any(named) and node.attributes.get_int("noop_with_empty_axes", 0)):
        return tensors[0]
    axes = sorted({axis % rank for axis in (named[0] if any(named) else range(rank))})
    keep = bool(node.attributes.get_int("keepdims", 1))
    return f.blocks.emit_te(lambda x: reduction(x, axes, keep), tensors[0], primfunc_name_hint="reduce")


def _over(x: Any, axes: Sequence[int], keep: bool, reducer: Any, term: Callable[..., Expr]) -> Any:
    """Reduces `term(place in x, place in the result)`. TVM misreads a reduction of one element."""
    long = [axis for axis in axes if not is_one(x.shape[axis])]
    steps = {axis: te.reduce_axis((0, x.shape[axis]), name=f"k{axis}") for axis in long}
    kept = [axis for axis in range(len(x.shape)) if keep or axis not in axes]

    def reduced(*at: Expr) -> Expr:
        places = dict(zip(kept, at, strict=True)) | dict.fromkeys(axes, index(0))
        places |= {axis: step.var for axis, step in steps.items()}
        found = term([places[axis] for axis in range(len(x.shape))], at)
        return reducer(found, [*steps.values()]) if steps else found

    return te.compute([1 if axis in axes else x.shape[axis] for axis in kept], reduced, name="reduced")


def _each(x: Any, function: Callable[[Expr], Expr]) -> Any:
    return te.compute(x.shape, lambda *at: function(x(*at)), name="each")


def _sum(sums: str, mean: bool, x: Any, axes: Sequence[int], keep: bool) -> Any:
    own = str(x.dtype)
    wide = sums if own == "float32" else own
    totals = _over(x, axes, keep, te.sum, lambda at, _: cast(x(*at), wide))
    count = cast(math.prod(x.shape[axis] for axis in axes), wide)
    return _each(totals, lambda total: cast(tirx.div(total, count) if mean else total, own))


def _instance_norm(sums: str, f: Function, node: Any) -> Any:
    if (tensors := tensors_of(f, node)) is None:
        return None
    x, op, axes = tensors[0], relax.op, range(2, tensors[0].ty.ndim)
    scale, bias = (op.reshape(vector, [-1, *[1] * len(axes)]) for vector in tensors[1:])

    def mean(y: Any) -> Any:
        return f.blocks.emit_te(lambda t: _sum(sums, True, t, axes, True), y, primfunc_name_hint="mean")

    deviations = f.emit(op.subtract(x, mean(x)))
    epsilon = relax.const(node.attributes.get_float("epsilon", 1e-5), str(x.ty.dtype))
    variance = op.add(mean(f.emit(op.multiply(deviations, deviations))), epsilon)
    return f.emit(op.add(op.multiply(deviations, op.multiply(op.rsqrt(variance), scale)), bias))


def _extreme(largest: bool, x: Any, axes: Sequence[int], keep: bool) -> Any:
    keys = _over(x, axes, keep, te.max if largest else te.min, lambda at, _: _key(x(*at), largest))
    return _each(keys, lambda key: _from_key(key, str(x.dtype)))


def _place(largest: bool, f: Function, node: Any) -> Any:
    if (tensors := tensors_of(f, node)) is None:
        return None
    if not (rank := tensors[0].ty.ndim):
        return relax.const(0, "int64")
    axis, keep = node.attributes.get_int("axis", 0) % rank, bool(node.attributes.get_int("keepdims", 1))
    last = node.attributes.get_int("select_last_index", 0)

    def place(x: Any, best: Any) -> Any:
        def candidate(at: list[Expr], result: Sequence[Expr]) -> Expr:
            found = tirx.bitwise_or(equal(x(*at), best(*result)), is_nan(x(*at)))
            return tirx.Select(found, cast(at[axis], "int64"), tirx.const(0 if last else 2**62, "int64"))

        return _over(x, [axis], keep, te.max if last else te.min, candidate)

    best = f.blocks.emit_te(
        lambda x: _extreme(largest, x, [axis], keep), tensors[0], primfunc_name_hint="best"
    )
    return f.blocks.emit_te(place, tensors[0], best)


def _max_pool(f: Function, node: Any) -> Any:
    """What a convolution or an activation gives has no -inf, and is left to TVM's own."""
    source, given = node.inputs[0].producer(), node.attributes
    usual = source is not None and source.op_type in ("Conv", "Activation", "DequantizeLinear")
    if usual or node.outputs[1:] or "pads" not in given or (tensors := tensors_of(f, node)) is None:
        return None
    rank, own = tensors[0].ty.ndim - 2, str(tensors[0].ty.dtype)
    geometry = [given.get_ints(name, [1] * rank) for name in ("kernel_shape", "strides", "pads", "dilations")]
    keys = f.blocks.emit_te(
        lambda x: _each(x, lambda item: _key(item, True)), tensors[0], primfunc_name_hint="keys"
    )
    pool = getattr(relax.op.nn, f"max_pool{rank}d")
    pooled = f.emit(pool(keys, *map(tuple, geometry), bool(given.get_int("ceil_mode", 0))))
    return f.blocks.emit_te(
        lambda x: _each(x, lambda key: _from_key(key, own)), pooled, primfunc_name_hint="values"
    )


def _key(x: Expr, largest: bool) -> Expr:
    """An integer in the order of the values, with NaN at the end that is sought."""
    if dtype(x) != "float32":
        return cast(x, "int8") if dtype(x) == "bool" else x
    nan = tirx.const(_MAGNITUDE if largest else -_MAGNITUDE, "int32")
    return tirx.Select(is_nan(x), nan, _mirrored(view(x, "int32")))


def _from_key(key: Expr, own: str) -> Expr:
    return view(_mirrored(key), own) if own == "float32" else cast(key, own)


def _mirrored(bits: Expr) -> Expr:
    return bits ^ (bits >> 31 & _MAGNITUDE)
