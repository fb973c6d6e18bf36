"""Races TVM's scan of a gated delta net against the chunked form, on one core, as a Markdown table.

The layer has Qwen3.5-0.8B's shape. The chunked kernel is built from the same register tile as the matmuls,
and follows passes/scan.py. It takes one sequence of whole chunks, so it pays nothing for being general.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
from race import race
from report import ratio, spread, table

from qplan.backends.tvm.emitter import kernel_options
from qplan.backends.tvm.isa import host_isa
from qplan.backends.tvm.kernels import recurrence
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel
from qplan.backends.tvm.kernels.functions import exp

HEADS, SIZE, TOKENS = 16, 128, 512
_ROWS, _UNROLL = 4, 4  # of a register tile


def by_token(k: Kernel, positions: Buffer, slots: Buffer, *tensors: Buffer) -> None:
    *operands, state, out = tensors
    sequences = recurrence.Sequences(positions, slots)
    recurrence.linear_attention(k, sequences, recurrence.Operands._make(operands), state, out)


def by_chunk(length: int, k: Kernel, _positions: Buffer, _slots: Buffer, *tensors: Buffer) -> None:
    query, key, value, decay, beta, _, out = tensors
    lanes, width, pitch = k.isa.lanes, min(k.isa.panel, length), SIZE + k.isa.panel
    vectors = range(0, width, lanes)

    def product(
        rows: int,
        depth: int | Callable[[Expr], Expr],
        a: Callable[..., Expr],
        b: Buffer,
        start: Expr,
        then: Callable[..., None],
    ) -> None:
        """Calls `then(row, column, vector)` for `a(row, step)` by the panel [depth, width] at `start`."""
        with k.loop(0, rows // _ROWS) as tile:
            sums = k.tile(
                _ROWS,
                len(vectors),
                [depth(tile) if callable(depth) else depth],
                lambda row, step: a(tile * _ROWS + row, step),
                lambda step: [b.load(start + step * width + at, lanes) for at in vectors],
                _UNROLL,
            )
            for row in range(_ROWS):
                for at in vectors:
                    then(tile * _ROWS + row, at, sums.load(row * width + at, lanes))

    def solve(head: Expr, first: Expr, state: Buffer) -> None:
        """The rows of `both` and `pairs` are the keys', and then the queries'."""
        both, turned, pairs = k.local(2 * length * pitch), k.local(SIZE * length), k.local(2 * length**2)
        total, since, between = k.local(length), k.local(length), k.local(length**2)
        running = k.zeros(1)

        def place(token: Expr) -> Expr:
            return ((first + token) * HEADS + head) * SIZE

        with k.loop(0, length) as token:
            running.store(0, running.load(0) + decay.load((first + token) * HEADS + head))
            total.store(token, running.load(0))
            for half, tensor in enumerate((key, query)):
                both.store((half * length + token) * pitch, tensor.load(place(token), SIZE))
            with k.loop(0, SIZE) as row:
                at = (token // width * SIZE + row) * width + token % width
                turned.store(at, both.load(token * pitch + row))
        since.store(0, exp(total.load(0, length)))
        with k.loop(0, length) as token:
            between.store(token * length, exp(total.load(token) - total.load(0, length)))
            with k.loop(token + 1, length) as later:
                between.store(token * length + later, tvm.tirx.const(0.0, "float32"))

        def own(row: Expr, step: Expr) -> Expr:
            return both.load(row * pitch + step)

        with k.loop(0, length // width) as panel:

            def decayed(row: Expr, at: int, sums: Expr) -> None:
                column = panel * width + at
                pairs.store(row * length + column, sums * between.load(row % length * length + column, lanes))

            product(2 * length, SIZE, own, turned, panel * SIZE * width, decayed)
        with k.loop(0, SIZE // width) as panel:
            known, updates, start = k.local(2 * length * width), k.local(length * width), panel * SIZE * width

            def recalled(row: Expr, at: int, sums: Expr) -> None:
                known.store(row * width + at, sums * since.load(row % length))

            def answered(row: Expr, at: int, sums: Expr) -> None:
                out.store(
                    place(row) + panel * width + at, sums + known.load((length + row) * width + at, lanes)
                )

            def learnt(row: Expr, at: int, sums: Expr) -> None:
                cell = start + row * width + at
                state.store(cell, state.load(cell, lanes) * since.load(length - 1) + sums)

            product(2 * length, SIZE, own, state, start, recalled)
            with k.loop(0, length) as token:
                for tensor in (key, query, value, out):
                    tensor.fetch(place(token + length) + panel * width, width)
                rest = value.load(place(token) + panel * width, width) - known.load(token * width, width)
                updates.store(token * width, rest)
            with k.loop(0, length) as token:  # forward substitution
                update = k.let(updates.load(token * width, width) * beta.load((first + token) * HEADS + head))
                updates.store(token * width, update)
                with k.loop(token + 1, length) as later:
                    rest = updates.load(later * width, width) - update * pairs.load(later * length + token)
                    updates.store(later * width, rest)
            product(
                length,
                lambda tile: (tile + 1) * _ROWS,
                lambda row, step: pairs.load((length + row) * length + step),
                updates,
                0,
                answered,
            )
            with k.loop(0, length) as token:
                left = between.load((length - 1) * length + token)
                updates.store(token * width, updates.load(token * width, width) * left)
            product(SIZE, length, lambda row, step: own(step, row), updates, 0, learnt)

    with k.loop(0, HEADS) as head:
        state = k.local(SIZE * SIZE)  # in panels
        with k.loop(0, SIZE * SIZE // lanes) as at:
            state.store(at * lanes, k.vector(0.0))
        with k.loop(0, TOKENS // length) as chunk:
            solve(head, chunk * length, state)


def arguments() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, TOKENS, HEADS * SIZE), np.float32) / np.float32(SIZE**0.5)
    decay, beta = random.random((2, 1, TOKENS, HEADS), np.float32)
    positions, state = np.arange(TOKENS)[None], np.zeros((1, HEADS, SIZE, SIZE), np.float32)
    return [positions, 0 * positions, q, k, v, decay / -10, beta, state, np.zeros_like(v)]


def built(write: Callable[..., None], given: list[np.ndarray]) -> Any:
    isa = host_isa()
    assert isa is not None
    kernel = Kernel.build(isa, [(array.dtype.name, array.shape) for array in given], write)
    with kernel_options(check_arguments=True):
        return tvm.tirx.build(kernel.with_attr("global_symbol", "scan"), tvm.target.Target(isa.target))[
            "scan"
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, given = parser.parse_args().rounds, arguments()
    tvm.get_global_func("runtime.config_threadpool")(1, 1)
    forms = {"token by token": by_token} | {f"chunks of {n}": partial(by_chunk, n) for n in (16, 32, 64)}
    kernels = {name: built(write, given) for name, write in forms.items()}
    tensors, results = [*map(tvm.runtime.tensor, given)], {}

    def rate(name: str, _: int) -> float:
        start = time.thread_time()
        kernels[name](*tensors)
        seconds = time.thread_time() - start
        results[name] = tensors[-1].numpy()
        return TOKENS / seconds

    rates, first = race(forms, rate, rounds), next(iter(forms))
    for result in results.values():
        np.testing.assert_allclose(result, results[first], atol=1e-4 * np.abs(results[first]).max())
    rows = [[name, spread(own, 0), ratio(own, rates[first])] for name, own in rates.items()]
    print(table(f"One layer, {TOKENS} tokens", ["", "tokens/s", f"over {first}"], rows))


if __name__ == "__main__":
    main()
