"""Runs a tensor-parallel group's programs in PyTorch, a thread for each member, with no engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from qplan.passes import ops
from qplan.passes.collectives import COLLECTIVES, all_reduce
from qplan.passes.interpret import call, interpret
from qplan.passes.shard import shard


def members_of(program, layers, shares, start=0, stop=None, alike=True):
    stop = stop or len(layers)
    return [shard(program, layers, start, stop, shares, rank, alike) for rank in range(len(shares))]


def exchanges(member):
    return [node for node in member.program.graph.nodes if node.target in COLLECTIVES]


def run_group(members, inputs):
    """The leader's outputs."""
    parts, barrier = [None] * len(members), threading.Barrier(len(members), timeout=60)

    def run(rank):
        def compute(node, args, kwargs):
            if node.target in ops.EXPERTS:
                return _own_experts(node, *args)
            if node.target not in COLLECTIVES:
                return call(node, args, kwargs)
            parts[rank] = args[0]
            barrier.wait()
            given = [*parts]
            barrier.wait()
            if node.target is all_reduce:
                return torch.stack(given).sum(0)
            return args[0] if rank else torch.cat(given, -1)

        try:
            with torch.no_grad():
                return interpret(members[rank].program, inputs, compute)
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(members)) as pool:
        runs = [pool.submit(run, rank) for rank in range(len(members))]
    for each in sorted(runs, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError)):
        each.result()
    return runs[0].result()


def _own_experts(node, x, weight, bias, chosen, experts, *shares):
    """As the kernels treat a choice of another member's expert."""
    own = (chosen >= 0) & (chosen < experts)
    y = call(node, [x, weight, bias, chosen * own, experts, *(each * own for each in shares)], {})
    return y if shares else y * own[..., None]
