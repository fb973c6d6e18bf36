"""Models and targets for the planner's tests and benchmarks, and a brute-force search to judge it by."""

import random
from dataclasses import replace
from itertools import combinations, pairwise, permutations, product
from typing import get_args

from qplan.backends import BACKENDS
from qplan.data.formats import Precision
from qplan.data.grain import Grain
from qplan.data.profile import CacheCost, Division, Layer, Profile, Scaled
from qplan.data.target import Device, Link, Pool, Target, Workload
from qplan.planner.cost.predictor import Predictor
from qplan.planner.placement import joined, repeats_only_at_ends
from qplan.runtime.format.state import FullCache

MIB, GIB = 2**20, 2**30


def device(name, *, flops=100e9, bandwidth=20e9, memory=8 * GIB, tdp=20.0, idle=1.0, celsius=40.0, **rest):
    rates, kind = dict.fromkeys(get_args(Precision), flops), rest.pop("kind", "cpu")
    spec = BACKENDS["onnx"]
    return Device(
        name, spec, kind, rates, bandwidth, int(memory), tdp, idle, celsius, 100.0, spec.cpu, **rest
    )


def target(*devices, **rest):
    return Target({d.name: d for d in devices}, **{"workload": Workload(max_context=1024)} | rest)


def dense(name, weight_bytes, *, key=None, width=1024, kinds=frozenset({"linear"}), **rest):
    row = Scaled(per_token=4 * width)
    flops, moved = Scaled(per_token=weight_bytes / 2), Scaled(weight_bytes, 8 * width)
    weights = {key or name: int(weight_bytes)}
    return Layer(name, flops, moved, weights, scratch_bytes=row, cut_bytes=row, kinds=kinds, **rest)


def decoder(blocks, *, width=1024, vocabulary=32_000, tied=True):
    """A transformer: an embedding, attention and an MLP for each block, and a head."""
    table = 4 * width * vocabulary
    embedding = dense("embed", table, key="table", width=width, kinds=frozenset({"embedding"}))
    layers = [replace(embedding, flops=Scaled(), bytes=Scaled(per_token=8 * width))]
    caches, kinds = (CacheCost(4 * width, 8 * width),), frozenset({"linear", "attention"})
    for i in range(blocks):
        states = (FullCache(f"attn{i}", 8 * width, 1, width, None),)
        layers.append(
            dense(f"attn{i}", 16 * width**2, width=width, caches=caches, states=states, kinds=kinds)
        )
        layers.append(dense(f"mlp{i}", 32 * width**2, width=width))
    head = dense("head", table, key="table" if tied else None, width=width)
    layers.append(replace(head, flops=Scaled(per_sequence=table / 2)))
    return Profile(tuple(layers), autoregressive=True, input_bytes=Scaled(per_token=8))


def divisible(profile, heads=8):
    """A decoder whose layers a group can share: attention by its heads, and the rest in fine units."""
    layers = []
    for layer in profile.layers:
        grain = Grain(heads, 1, 1) if layer.caches else Grain(256, 1, 1)
        division = Division(grain, layer.flops, Scaled(layer.bytes.fixed), layer.weights, bool(layer.caches))
        sent = (
            {"gathered": Scaled(per_sequence=2**17)}
            if layer.name == "head"
            else {"exchanges": (layer.cut_bytes,)}
        )
        layers.append(replace(layer, divisions=(division,), **sent))
    return replace(profile, layers=tuple(layers))


def board(name, **figures):
    """A CPU that can be in a group, on a host of its own."""
    return device(name, **{"host": f"{name}-host"} | figures).through(BACKENDS["tvm"])


def cluster(*boards, latency=50e-6, bandwidth=125e6, **rest):
    links = tuple(Link((a.name, b.name), bandwidth, latency) for a, b in combinations(boards, 2))
    return target(*boards, **{"links": links} | rest)


def random_cluster(rng, profile, count):
    """Unlike boards, of which some are short of memory, on a link from a fast cable to Wi-Fi."""
    workload = Workload(rng.choice([64, 512, 896]), rng.choice([1, 8, 128]), 1024)
    size = sum(
        Predictor(profile, target(board("x"), workload=workload)).footprints(
            ((("x", len(profile.layers)),),)
        )["x"]
    )
    boards = [
        board(
            name,
            flops=10 ** rng.uniform(11, 11.6),
            bandwidth=10 ** rng.uniform(10, 10.5),
            memory=size * rng.choice([rng.uniform(0.5, 0.9), rng.uniform(1, 3)]),
            tdp=10 ** rng.uniform(0.7, 1.3),
            idle=rng.choice([0.0, 2.0]),
        )
        for name in "abcdefghijklmnop"[:count]
    ]
    link = {"latency": 10 ** rng.uniform(-5, -2.5), "bandwidth": 10 ** rng.uniform(7.5, 9.5)}
    return cluster(*boards, workload=workload, **link)


def flops_of(layer, step, rates):
    """With attention's at their cost."""
    attention = sum(cache.at(step).flops for cache in layer.caches)
    return layer.cost(step).flops + (rates.attention_cost - 1) * attention


def network(rng, count):
    """No phases. As in a vision model, activations shrink and weights grow with depth, unevenly."""
    layers = []
    for i in range(count):
        weights = 2 * GIB / count * 10 ** (i / count - 0.5 + rng.uniform(-0.3, 0.3))
        cut = Scaled(4 * MIB * 10 ** (-1.5 * i / count + rng.uniform(-0.2, 0.2)))
        flops = Scaled(weights * 10 ** (2 - 2 * i / count + rng.uniform(-0.4, 0.4)))
        moved = Scaled(weights + 2 * cut.fixed)
        layers.append(Layer(f"l{i}", flops, moved, {f"l{i}": int(weights)}, scratch_bytes=cut, cut_bytes=cut))
    return Profile(tuple(layers), autoregressive=False, input_bytes=Scaled(MIB))


def random_decoder(rng, layers):
    vocabulary, tied = rng.choice([4000, 32_000]), rng.random() < 0.5
    return decoder(layers // 2 - 1, width=2048, vocabulary=vocabulary, tied=tied)


def random_target(rng, profile, count):
    """Unlike devices, of which some are short of memory, hot, warming, static, pooled or far away."""
    workload = Workload(rng.choice([64, 512, 896]), rng.choice([8, 32, 128]), 1024)
    whole = (("x", len(profile.layers)),)
    size = sum(Predictor(profile, target(device("x"), workload=workload)).footprints((whole,))["x"])
    members = []
    for name in "abcdefghijklmnop"[:count]:
        tdp = 10 ** rng.uniform(0.5, 2)
        figures = {
            "flops": 10 ** rng.uniform(11, 12.5),
            "bandwidth": 10 ** rng.uniform(10, 11),
            "memory": size * rng.choice([rng.uniform(0.25, 0.9), rng.uniform(1, 3)]),
            "idle": tdp * rng.choice([0, 0.02, 0.1]),
            "pool": rng.choice([None, None, "soc"]),
            "static_shapes": profile.autoregressive and rng.random() < 0.1,
        }
        if (heat := rng.random()) < 0.2:
            figures["celsius"] = rng.uniform(70, 90)
        elif heat < 0.3:
            figures |= {"ambient_c": 25.0, "thermal_resistance_c_w": rng.uniform(55, 75) / tdp}
        members.append(device(name, tdp=tdp, **figures))
    pools = {"soc": Pool(int(size * rng.uniform(0.8, 3)), 100e9, rng.choice([None, 30.0]))}
    links = (Link(("a", "b"), 10 ** rng.uniform(8, 10), rng.choice([1e-5, 1e-3])),)
    return target(*members, pools=pools, links=links, workload=workload)


def small_problem(seed):
    """One that brute force can solve."""
    rng = random.Random(seed)
    if rng.random() < 0.4:
        profile, count = network(rng, rng.randint(3, 8)), rng.randint(2, 4)
    else:
        layers, count = rng.choice([(4, 2), (4, 3), (6, 2), (8, 2)])
        profile = random_decoder(rng, layers)
    return profile, random_target(rng, profile, count)


def brute_force(space, archive):
    """Visits every plan, one at a time."""
    count = space.layer_count
    sites = (*space.devices, *space.groups)
    orders = [order for n in range(len(space.devices)) for order in permutations(sites, n + 1)]
    orders = [order for order in orders if repeats_only_at_ends(order)]
    orders += [(*order, order[0]) for order in orders if len(order) > 1]
    placements = [
        tuple(zip(order, (stop - start for start, stop in pairwise((0, *cuts, count))), strict=True))
        for order in orders
        for cuts in combinations(range(1, count), len(order) - 1)
    ]
    plain = [each for each in placements if set(dict(each)) <= set(space.devices)]
    for each in (*product(plain, repeat=len(space.pins)), *zip(placements)):
        if space.legal(layout := joined(*each)):
            archive.visit(layout)


def placement_of(decision, phase=None):
    stages = decision.plan.phases[phase] if phase else decision.plan.stages
    return tuple((stage.device, stage.stop - stage.start) for stage in stages)
