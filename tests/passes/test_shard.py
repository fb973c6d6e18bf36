"""The pass that divides a stage among a group, run in PyTorch with no engine."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from harness import assert_close, eager, source, target_with
from lockstep import exchanges, members_of, run_group
from sequences import model, tokens
from torch.fx import Graph

from qplan.build.frontend import trace_model
from qplan.data import rotation
from qplan.data.grain import Grain
from qplan.data.weights import QuantisedWeight
from qplan.passes import costs, ops
from qplan.passes.canonical.rewrite import Rewrite
from qplan.passes.interpret import decoder_inputs, interpret
from qplan.passes.layers import find_layers
from qplan.passes.lower import lower_stage
from qplan.passes.ops import aten
from qplan.passes.program import Program, annotate, shape, value
from qplan.passes.shard.weights import part_of

SEEDS = 16
GROUPS = [0.5, 0.5], [0.2, 0.5, 0.3], [0.25] * 4, [0.02, 0.38, 0.1, 0.3, 0.2]
# The exchanges in each layer, between the embedding's and the head's.
EXCHANGES = {
    "gpt_oss": [1] * 6,  # grouped heads, sinks, windows, biased experts
    "qwen3_5": [1] * 4,  # a gated delta net; gated attention on one KV head, with a norm for each head
    "bloom": [1] * 4,  # three heads, ALiBi, interleaved projections, biases
    "mamba": [2] * 3,  # its channels meet once more, ahead of the scan
}


@pytest.fixture(scope="module")
def traced(decoder_folder):
    return functools.cache(
        lambda name: trace_model(source(decoder_folder(name)), target_with(), weights=True)[0]
    )


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_family_matches_pytorch_on_groups_of_two_to_five(name, traced):
    program, layers, ids = traced(name).program, traced(name).layers, tokens(11, 0)
    expected = eager(lambda x: model(name)(x).logits, [ids])[0]
    for shares in GROUPS[[*EXCHANGES].index(name) % 2 :: 2]:
        members = members_of(program, layers, shares)
        assert_close(run_group(members, decoder_inputs([ids]))[0].numpy(), expected)
        for member in members:
            found = [len({*layer.nodes} & {*exchanges(member)}) for layer in member.layers]
            assert found == [1, *EXCHANGES[name], 1]


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_planner_is_told_what_each_member_holds(name, traced):
    program, layers, workload = traced(name).program, traced(name).layers, target_with().workload
    whole = costs.profile(program, layers, workload, divides=True).layers
    assert [len(layer.exchanges) for layer in whole] == [1, *EXCHANGES[name], 0]
    shares = [0.6, 0.4]
    for rank, member in enumerate(members_of(program, layers, shares)):
        real = costs.profile(member.program, member.layers, workload).layers
        told = [layer.of_member(shares, rank) for layer in whole]
        for measure in (_weight_bytes, lambda layers: sum(layer.state_bytes(64) for layer in layers)):
            assert measure(told) == pytest.approx(measure(real), rel=0.02)
        assert _weight_bytes(real) < 0.8 * _weight_bytes(whole)


def test_members_that_round_unalike_take_the_leaders_routing_as_the_planner_is_told(traced):
    program, layers = traced("gpt_oss").program, traced("gpt_oss").layers
    told = costs.profile(program, layers, target_with().workload, divides=True).layers
    assert [len(layer.agreements) for layer in told] == [0, *[0, 1] * 3, 0]
    inputs, members = decoder_inputs([tokens(11, 0)]), members_of(program, layers, GROUPS[1], alike=False)
    assert {len(exchanges(each)) for each in members} == {len(layers) + 3}
    assert_close(run_group(members, inputs)[0].numpy(), interpret(program, inputs)[0].numpy())


def _weight_bytes(layers):
    return sum({key: size for layer in layers for key, size in layer.weights.items()}.values())


class RandomDecoder:
    """Blocks of any operators between two matmuls, of which many cannot be divided."""

    def __init__(self, like, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        graph, self.quantised = Graph(), {}
        given = like.graph.find_nodes(op="placeholder")
        ids, self.positions, rows = (annotate(graph.placeholder(x.target), value(x), "") for x in given)
        output, self.tokens = graph.output(()), value(ids).shape[1]
        output.meta = {}
        self.program = Program(
            "random", graph, {}, like.inputs, ("logits",), like.axis_names, like.max_context, self.quantised
        )
        self.new = Rewrite(self.program, output)
        table = self.weight(self.random.choice([3, 50]), 8)
        x = self.call(aten.embedding.default, table, ids)
        for _ in range(2):
            x = self.block(x)
        x = self.call(aten.index_select.default, x, 1, rows)
        output.args = ((self.call(aten.linear.default, x, table, None),),)

    def call(self, *arguments):
        return self.new.call(*arguments)

    def weight(self, *sizes):
        values = self.numbers.normal(size=sizes) / math.sqrt(sizes[-1])
        return self.new.constant("weight", torch.tensor(values, dtype=torch.float32))

    def linear(self, x, width):
        weight = self.weight(width, columns := shape(x)[-1])
        if self.random.random() < 0.4:
            rotated = columns % rotation.BLOCK == 0
            group = rotation.run_for(columns) if rotated else 32
            scales = self.numbers.uniform(0.1, 0.3, (width, -(-columns // group))) / math.sqrt(columns)
            quants = self.numbers.integers(-8, 8, (width, columns), np.int8)
            self.quantised[weight] = QuantisedWeight(
                "int4", quants, scales.astype(np.float16), group, rotated
            )
        return self.call(aten.linear.default, x, weight, self.random.choice([None, self.weight(width)]))

    def block(self, x):
        normed = self.call(aten.rms_norm.default, x, [8], self.weight(8), 1e-3)
        for _ in range(self.random.choice([1, 1, 2])):
            made = [self.linear(normed, self.random.choice([12, 24, 96, 256]))]
            for _ in range(self.random.randrange(5)):
                step = self.random.choice([self.by_column, self.by_head, self.by_head, self.mix_tokens])
                made.append(step(made[-1], self.random.choice(made), normed))
            branch = self.linear(made[-1], 8)
            scaling = self.random.choice([None, None, 0.5, self.weight(8), branch, normed])
            branch = branch if scaling is None else self.call(aten.mul.Tensor, branch, scaling)
            x = self.call(aten.add.Tensor, *self.random.sample([x, branch], 2))
        return x

    def by_column(self, x, earlier, normed):
        width = shape(x)[-1]
        start = self.random.randrange(width)
        return self.random.choice(
            [
                lambda: self.call(aten.tanh.default, x),
                lambda: self.call(aten.mul.Tensor, x, self.linear(normed, width)),
                lambda: self.call(aten.add.Tensor, x, self.linear(earlier, width)),
                lambda: self.call(aten.slice.Tensor, x, -1, start, None, self.random.choice([1, 2])),
                lambda: self.call(aten.cat.default, [x, earlier], 2),
                lambda: self.call(aten.rms_norm.default, x, [width], self.weight(width), 1e-3),
                lambda: self.call(aten.cumsum.default, x, 2),
            ]
        )()

    def by_head(self, x, earlier, normed):
        heads = self.divisor(shape(x)[-1])
        size, axis = shape(x)[-1] // heads, self.random.choice([2, 3])
        if self.random.random() < 0.3:  # with tokens and heads on one axis, in either order
            y = self.new.reshape(x, [self.tokens * heads, size])
            y = self.call(aten.mul.Tensor, self.call(aten.softmax.int, y, 1), self.weight(size))
            if self.random.random() < 0.3:
                y = self.call(
                    aten.permute.default, self.new.reshape(y, [heads, self.tokens, size]), [1, 0, 2]
                )
            return self.new.reshape(y, value(x).shape)
        y = self.new.reshape(x, [1, self.tokens, heads, size])
        y = self.random.choice(
            [
                lambda: self.call(aten.layer_norm.default, y, [size], self.weight(size), None, 1e-2),
                lambda: self.call(aten.permute.default, y, [0, 1, 3, 2]),
                lambda: self.call(aten.sum.dim_IntList, y, [axis], self.random.random() < 0.5),
                lambda: self.call(aten.softmax.int, y, axis),
                lambda: self.call(aten.slice.Tensor, y, axis, shape(y)[axis] // 2),
                lambda: self.call(aten.cat.default, [y, y], axis),
                lambda: self.call(aten.constant_pad_nd.default, y, [0, 0, 1, 2][4 - 2 * (4 - axis) :], 1.0),
                lambda: self.call(aten.mul.Tensor, y, self.weight(heads, 1)),
                lambda: self.call(
                    aten.expand.default, self.call(aten.amax.default, y, [axis], True), value(y).shape
                ),
            ]
        )()
        return self.new.reshape(y, [1, self.tokens, math.prod(shape(y)[2:])])

    def mix_tokens(self, x, earlier, normed):
        width, at = shape(x)[-1], self.positions
        kv_heads = self.divisor(heads := self.divisor(width))
        k, v = (self.linear(normed, width // heads * kv_heads) for _ in range(2))

        def attention():
            qkv, sinks = self.call(aten.cat.default, [x, k, v], 2), self.weight(heads)
            return self.call(
                ops.cached_attention, qkv, at, None, None, "", heads, kv_heads, 0.3, 3, None, None, sinks
            )

        def recurrence():
            decay = self.call(aten.neg.default, self.call(aten.abs.default, self.linear(normed, heads)))
            return self.call(ops.linear_attention, k, v, x, decay, None, heads, kv_heads, at, "")

        def convolution():
            return self.call(ops.causal_conv, x, self.weight(3, width), self.weight(width), True, at, "")

        return self.random.choice([attention, attention, recurrence, convolution])()

    def divisor(self, number):
        return self.random.choice([each for each in range(1, 13) if number % each == 0])


def test_any_graph_gives_the_same_on_any_group_and_any_layers(traced):
    inputs, divided = decoder_inputs([[2, 0, 1, 1], [1, 2]]), 0
    for seed in range(SEEDS):
        built = RandomDecoder(traced("bloom").program, seed)
        program, layers, choose = built.program, find_layers(built.program), built.random
        shares = [choose.choice([1, 1, 2, 3, 20]) for _ in range(choose.randint(2, 5))]
        start, stop = choose.choice([(0, len(layers)), sorted(choose.sample(range(len(layers) + 1), 2))])
        members = members_of(program, layers, shares, start, stop)
        expected, found = interpret(program, inputs)[0], run_group(members, inputs)[0]
        torch.testing.assert_close(
            found, expected, rtol=0, atol=1e-4 * expected.abs().max(), msg=f"seed {seed}"
        )

        # Each takes the inputs of the stage undivided, and the leader gives its outputs.
        whole = lower_stage(program, layers, start, stop, "whole").graph
        own = [lower_stage(*each[:2], start, stop, "part", reads=each.reads).graph for each in members]
        assert all(_tensors(graph.inputs) == _tensors(whole.inputs) for graph in own), seed
        assert _tensors(own[0].outputs) == _tensors(whole.outputs), seed
        divided += len(exchanges(members[0])) > 2
    assert divided > SEEDS / 3


def _tensors(values):
    return [(each.name, str(each.shape)) for each in values]


def test_spans_cover_an_axis_and_keep_a_members_heads_in_even_groups():
    choose = random.Random(0)
    for _ in range(300):
        fine, group, units = choose.randint(1, 4), choose.randint(1, 5), choose.randint(1, 6)
        grain = Grain(fine * group * units, fine * group, fine)
        spans = grain.spans([choose.uniform(0.01, 1) for _ in range(choose.randint(2, 8))])
        assert [place for span in spans for place in span] == [*range(grain.length)]
        for span in filter(None, spans):
            step = fine if span[0] // grain.unit == span[-1] // grain.unit else grain.unit
            assert span.start % step == span.stop % step == 0


@pytest.mark.parametrize(("start", "stop", "run"), [(256, 768, 256), (128, 768, 128), (0, 448, 64)])
def test_a_rotated_matrix_keeps_its_values_and_its_longest_run(start, stop, run):
    numbers = np.random.default_rng(0)
    quants, scales = numbers.integers(-8, 8, (5, 768), np.int8), numbers.random((5, 3)).astype(np.float16)
    whole = QuantisedWeight("int4", quants, scales, 256, rotated=True)
    part = part_of(whole, 1, np.arange(start, stop))
    assert part.group == run
    np.testing.assert_allclose(part.widen(), whole.widen()[:, start:stop], atol=1e-5)
