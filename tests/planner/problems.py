"""Models and targets for the planner's tests, and an exhaustive search to judge it by."""

import random
from dataclasses import replace
from itertools import combinations, pairwise, permutations
from typing import get_args

from qplan.data.profile import CacheCost, Layer, Profile, Scaled
from qplan.data.target import Device, Link, Pool, Precision, Target, Workload
from qplan.planner.predictor import Predictor

MIB, GIB = 2**20, 2**30


def device(name, *, flops=100e9, bandwidth=20e9, memory=8 * GIB, tdp=20.0, idle=1.0, celsius=40.0, **rest):
    rates = dict.fromkeys(get_args(Precision), flops)
    return Device(
        name, "onnx", "cpu", rates, bandwidth, int(memory), tdp, idle, celsius, 100.0, "CPU", **rest
    )


def target(*devices, **rest):
    return Target({d.name: d for d in devices}, **{"workload": Workload(max_context=1024)} | rest)


def dense(name, weight_bytes, *, key=None, width=1024, **rest):
    row = Scaled(per_token=4 * width)
    flops, moved = Scaled(per_token=weight_bytes / 2), Scaled(weight_bytes, 8 * width)
    return Layer(
        name, flops, moved, {key or name: int(weight_bytes)}, scratch_bytes=row, cut_bytes=row, **rest
    )


def decoder(blocks, *, width=1024, vocabulary=32_000):
    """A transformer whose embedding and head are tied."""
    table = 4 * width * vocabulary
    layers = [replace(dense("embed", table, key="table"), flops=Scaled(), bytes=Scaled(per_token=8 * width))]
    for i in range(blocks):
        layers.append(
            dense(f"attn{i}", 16 * width**2, width=width, caches=(CacheCost(4 * width, 8 * width),))
        )
        layers.append(dense(f"mlp{i}", 32 * width**2, width=width))
    layers.append(replace(dense("head", table, key="table"), flops=Scaled(per_sequence=table / 2)))
    return Profile(tuple(layers), decoder=True, input_bytes=Scaled(per_token=8))


def random_problem(seed, *, blocks=(1, 4), devices=(2, 3)):
    """Unlike devices, of which some are short of memory, hot, pooled or behind a slow link."""
    rng = random.Random(seed)
    profile = decoder(rng.randint(*blocks), width=2048, vocabulary=rng.choice([1000, 16_000]))
    needed = Predictor(profile, target(device("x"))).estimate((("x", len(profile.layers)),))
    size = needed.prediction.memory_bytes["x"]
    members = []
    for name in "abcdefghijklmnop"[: rng.randint(*devices)]:
        tdp = 10 ** rng.uniform(0.5, 2)
        figures = {
            "flops": 10 ** rng.uniform(11, 12.5),
            "bandwidth": 10 ** rng.uniform(10, 11),
            "memory": size * rng.choice([rng.uniform(0.3, 0.9), rng.uniform(0.3, 0.9), rng.uniform(1, 2)]),
            "idle": tdp * rng.choice([0, 0.02, 0.1]),
            "celsius": rng.choice([40, 40, 85]),
            "pool": rng.choice([None, None, "soc"]),
        }
        members.append(device(name, tdp=tdp, **figures))
    pools = {"soc": Pool(int(size * rng.uniform(0.8, 2)))}
    links = (Link(("a", "b"), 10 ** rng.uniform(8, 10), rng.choice([1e-5, 1e-3])),)
    return profile, target(*members, pools=pools, links=links)


def every_fitting_plan(profile, hardware):
    """The estimate of each placement that fits, by placement."""
    predictor, count = Predictor(profile, hardware), len(profile.layers)
    orders = [order for n in range(len(hardware.devices)) for order in permutations(hardware.devices, n + 1)]
    orders += [(*order, order[0]) for order in orders if len(order) > 1]
    placements = (
        tuple(zip(order, (stop - start for start, stop in pairwise((0, *cuts, count))), strict=True))
        for order in orders
        for cuts in combinations(range(1, count), len(order) - 1)
    )
    return {p: estimate for p in placements if not (estimate := predictor.estimate(p)).overflow}


def placement_of(decision):
    return tuple((stage.device, stage.stop - stage.start) for stage in decision.plan.stages)
