"""Canonical forms, layers and cuts."""

import collections

import pytest
import torch
from harness import ZOO, planned

from qplan.data.inputs import parse_inputs
from qplan.errors import QplanError
from qplan.passes.canonical import canonicalise
from qplan.passes.interpret import as_inputs, interpret
from qplan.passes.layers import find_layers
from qplan.passes.lower import lower_stage
from qplan.passes.tasks import Forward
from qplan.passes.trace import trace


def program_of(module, *inputs):
    return canonicalise(trace(Forward("net", module, module, parse_inputs(inputs, "test"))))


def function(forward):
    return type("Net", (torch.nn.Module,), {"forward": lambda self, x: forward(x)})()


def operators(program, layers):
    return collections.Counter(
        node.op_type for node in lower_stage(program, layers, 0, len(layers), "all").graph
    )


@pytest.mark.parametrize(
    ("name", "layers", "block"),
    [
        (
            "llama",
            "embed_tokens layers.0.self_attn layers.0.mlp layers.1.self_attn layers.1.mlp lm_head",
            {"Linear": 11, "RMSNormalization": 5, "Add": 4, "Mul": 2, "Gather": 2},
        ),
        (
            "gpt2",
            "wte h.0.attn h.0.mlp h.1.attn h.1.mlp lm_head",
            {"Linear": 9, "LayerNormalization": 5, "Add": 5, "Gather": 3},
        ),
    ],
)
def test_a_decoder_becomes_half_blocks_of_fused_operators(name, layers, block, decoder_folder):
    plan = planned(decoder_folder(name))
    assert [layer.name for layer in plan.layers] == layers.split()
    assert operators(plan.program, plan.layers) == {
        **block,
        "CachedAttention": 2,
        "Activation": 2,
        "Identity": 1,
    }


def test_a_window_is_read_from_the_mask(decoder_folder):
    plan = planned(decoder_folder("gemma2"))
    caches = lower_stage(plan.program, plan.layers, 0, len(plan.layers), "all").caches
    assert [(cache.window, cache.softcap) for cache in caches] == [(8, 2.0), (None, 2.0)]


def test_a_residual_branch_is_one_layer_and_masks_are_recomputed():
    plan = planned(f"{ZOO}:bert")
    assert len(plan.layers) == 1 + 2 * 2 + 1
    stage = lower_stage(plan.program, plan.layers, 3, 4, "second attention")
    assert sorted(value.name.partition(".")[0] for value in stage.graph.inputs) == ["cut", "in"]


@pytest.mark.parametrize(
    ("spelling", "recognised"),
    [
        (lambda x: x * x.sigmoid(), True),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), True),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
        (lambda x: x * (1.702 * x).sigmoid(), False),
    ],
)
def test_activations_are_known_by_their_values(spelling, recognised):
    program = program_of(function(lambda x: spelling(x @ torch.eye(3))), "x=float32[3]")
    assert ("Activation" in operators(program, find_layers(program))) == recognised


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: x + torch.randn_like(x), "randn_like.* draws random numbers"),
        (lambda x: x[x > 0], "depend on the data"),
        (
            lambda x: x if x.sum() > 0 else -x,
            r"test_graph.py:\d+: the top module branches or loops on a tensor's values",
        ),
        (lambda x: x * 2 if len(x) > 4 else x, "does not treat every size"),
        (lambda x: "text", "must return tensors"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(forward, cause):
    with pytest.raises(QplanError, match=cause):
        program_of(function(forward), "x=float32[n:1..8]")


def test_state_between_calls_is_refused():
    module = function(lambda x: x + module.calls.add_(1))
    module.register_buffer("calls", torch.zeros(1))
    with pytest.raises(QplanError, match="forward changes calls"):
        program_of(module, "x=float32[3]")


def assert_traced_as_it_runs(net, shape):
    program = program_of(net, f"x=float32[{shape}]")
    assert [*program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)]
    x = torch.randn([2 if ":" in size else int(size) for size in shape.split(",")])
    torch.testing.assert_close(interpret(program, as_inputs(program, {"x": x.numpy()}))[0], net(x))


@pytest.mark.parametrize("bias", [None, (3,), (1, 3), ()])
@pytest.mark.parametrize("shape", ["4", "n:1..5,4", "2,n:1..5,4"])
def test_the_stand_in_for_linear_leaves_no_trace(shape, bias):
    net = function(lambda x: torch.nn.functional.linear(x, net.weight, net.bias))
    net.weight = torch.nn.Parameter(torch.randn(3, 4))
    net.bias = None if bias is None else torch.nn.Parameter(torch.randn(bias))
    assert_traced_as_it_runs(net, shape)
    assert not torch.fx.config.do_not_emit_stack_traces


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (lambda f, x: torch.vmap(f)(x), "n:1..5,4"),
        (lambda f, x: torch.func.jvp(f, (x,), (x * x,))[1], "2,4"),
    ],
)
def test_a_linear_layer_is_traced_under_a_transform(transform, shape):
    net = function(lambda x: transform(net.inner, x))
    net.inner = torch.nn.Linear(4, 3)
    assert_traced_as_it_runs(net, shape)


@pytest.mark.parametrize("given", ["x=float32[2,5]", "x=int64[2,4]", "x=float64[2,4]", "x=float32[2,n:2..5]"])
def test_a_linear_layer_still_refuses_an_input_that_it_cannot_take(given):
    with pytest.raises(QplanError):
        program_of(torch.nn.Sequential(torch.nn.Linear(4, 3)), given)
