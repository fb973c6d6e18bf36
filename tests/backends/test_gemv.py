"""A GPU's matmuls of few rows, with each kernel's threads run as loops on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.s_tir import dlight

from qplan.backends.tvm.cuda import target_of
from qplan.backends.tvm.gemv import GemvOr
from qplan.backends.tvm.portable import PRODUCT

CUDA = target_of(SimpleNamespace(runs_on="cuda"))


def linear(rows, columns, depth):
    """With fp16 weights, and a residual sum fused into it."""
    x, rest = te.placeholder((1, rows, depth)), te.placeholder((1, rows, columns))
    halves, k = te.placeholder((columns, depth), "float16"), te.reduce_axis((0, depth))
    matrix = te.compute(halves.shape, lambda *at: halves(*at).astype("float32"))
    product = te.compute(rest.shape, lambda b, i, j: te.sum(x[b, i, k] * matrix[j, k], k), name=PRODUCT)
    result = te.compute(rest.shape, lambda *at: product(*at) + rest(*at))
    return scheduled(x, halves, rest, result)


def scheduled(*tensors):
    with CUDA:
        function = te.create_prim_func(tensors, "int64")
        return GemvOr(dlight.gpu.Matmul()).apply(function, CUDA, False).mod["main"]


def warps(statement):
    """The threads along the first axis of its kernel's blocks."""
    found = set()

    def note(loop):
        if loop.thread_binding is not None and loop.thread_binding.thread_tag == "threadIdx.x":
            found.add(loop.extent.value)
        return loop

    tvm_ffi.structural_map(statement, (tirx.For, note))
    return found


def serial(loop):
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def for_few_rows(function, *arrays):
    """The result, in place of the last array, of the kernel in which whole warps share the sums."""
    choice = function.body.block.body
    assert (warps(choice.then_case), warps(choice.else_case)) == ({32}, {8})
    on_cpu = function.with_body(tvm_ffi.structural_map(choice.then_case, (tirx.For, serial)))
    tensors = [*map(tvm.runtime.tensor, arrays)]
    tirx.build(s_tir.Schedule(on_cpu).mod, "llvm")(*tensors)
    return tensors[-1].numpy()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 16, 512), (5, 13, 280)])
def test_a_linear_layer_of_few_rows(rows, columns, depth):
    x, halves, rest = (
        normal(1, rows, depth),
        normal(columns, depth).astype(np.float16),
        normal(1, rows, columns),
    )
    found = for_few_rows(linear(tirx.Var("tokens", "int64"), columns, depth), x, halves, rest, rest * np.nan)
    np.testing.assert_allclose(found, x @ halves.T.astype(np.float64) + rest, atol=1e-4)


def test_attentions_sum_over_the_context():
    tokens, past = tirx.Var("tokens", "int64"), tirx.Var("past", "int64")
    weights, values, k = (
        te.placeholder((2, tokens, past)),
        te.placeholder((2, past, 40)),
        te.reduce_axis((0, past)),
    )
    sums = te.compute(
        (2, tokens, 40), lambda h, i, j: te.sum(weights[h, i, k] * values[h, k, j], k), name="matmul"
    )
    a, b = normal(2, 3, 70), normal(2, 70, 40)
    found = for_few_rows(scheduled(weights, values, sums), a, b, normal(2, 3, 40) * np.nan)
    np.testing.assert_allclose(found, a @ b, atol=1e-4)


def test_dlight_has_no_cause_to_warn_of_the_target():
    assert CUDA.attrs["max_shared_memory_per_block"] == 49152


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "threads"),
    [(2, 16, 64, 32), (64, 16, 64, 8), (2, 16, 36, 8), (2, 600_000, 8, 8)],
)
def test_fixed_sizes_get_one_kernel(rows, columns, depth, threads):
    assert warps(linear(rows, columns, depth).body) == {threads}
