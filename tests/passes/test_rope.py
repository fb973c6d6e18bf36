"""Rope of any pairing and extent moves into the attention operator, by reordering the projection's rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from handwritten import BLOCK, SIZE, WIDTH, Fused, Gpt
from harness import assert_close, planned

from qplan.passes import ops
from qplan.passes.canonical import canonicalise
from qplan.passes.canonical.rewrite import calls
from qplan.passes.interpret import interpret
from qplan.passes.ops import aten
from qplan.passes.program import shape
from qplan.passes.tasks import CausalLM
from qplan.passes.trace import trace

IDS = torch.arange(3, 14)[None]


class ByHead(Fused):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3 * SIZE)).transpose(1, 2).chunk(3, -1)
        return self.out(self.attend(q, k, v, x.shape[1]).transpose(1, 2).flatten(2))


def turning(order, rates=None):
    """Turns each even place of `order` with the next, and leaves the rest of the head."""
    size = len(order)
    partners = {order[i]: order[i ^ 1] for i in range(size)}
    rates = rates or [0.6 ** (order.index(place) // 2) for place in range(size)]
    angles = torch.outer(torch.arange(BLOCK), torch.tensor(rates))
    cos, sin = angles.cos(), angles.sin()

    def turn(x, length):
        taken = [x[..., partners[place] : partners[place] + 1] for place in range(size)]
        turned = torch.cat([-each if place in order[::2] else each for place, each in enumerate(taken)], -1)
        return torch.cat([x[..., :size] * cos[:length] + turned * sin[:length], x[..., size:]], -1)

    return turn


def attention_of(turn_q, turn_k):
    class Turned(Fused):
        def attend(self, q, k, v, length):
            return F.scaled_dot_product_attention(turn_q(q, length), turn_k(k, length), v, is_causal=True)

    return checked_attention(Turned)


def checked_attention(mixer):
    (node,) = calls(checked_program(mixer), ops.cached_attention)
    return node


def checked_program(mixer):
    """Once it is seen to give the module's logits."""
    torch.manual_seed(0)
    module = Gpt(mixer).eval()
    program = canonicalise(trace(CausalLM("net", module, module, vocabulary=301, max_positions=BLOCK), BLOCK))
    places = torch.arange(IDS.shape[1])
    (logits,) = interpret(program, {"ids": IDS, "positions": places[None], "rows": places})
    assert_close(logits.numpy(), module(IDS).detach().numpy())
    return program


def is_fused(attention):
    qkv, _, cos, *_ = attention.args
    return qkv.target is aten.linear.default and cos is not None


@pytest.mark.parametrize("seed", range(6))
def test_any_pairing_of_any_part_of_a_head_is_fused(seed):
    size = [2, 4, 6, SIZE][seed % 4]
    turn = turning(random.Random(seed).sample(range(size), size))
    assert is_fused(attention_of(turn, turn))


def test_what_is_no_common_rotation_stays_outside_and_right():
    uneven = turning([0, 1, 2, 3], rates=[1.0, 0.5, 0.3, 0.3])
    assert not is_fused(attention_of(uneven, uneven))
    assert not is_fused(attention_of(turning([0, 1, 2, 3]), turning([0, 2, 1, 3])))


def test_a_projection_that_gives_each_head_its_three_parts_in_turn_is_reordered():
    assert checked_attention(ByHead).args[0].target is aten.linear.default


def test_reordering_never_holds_a_matrix_twice():
    class Twice(ByHead):
        def forward(self, x):
            return super().forward(super().forward(x))

    class Leaking(ByHead):
        def forward(self, x):
            return super().forward(x) + self.qkv(x)[..., :WIDTH]

    for mixer in (Twice, Leaking):
        weights = {node.args[1] for node in calls(checked_program(mixer), aten.linear.default)}
        assert [shape(each) for each in weights].count((3 * WIDTH, WIDTH)) == 1


@pytest.mark.parametrize("name", ["neox", "phi", "cohere2"])
def test_the_families_with_such_rope_are_fused(name, decoder_folder):
    assert is_fused(calls(planned(decoder_folder(name)).program, ops.cached_attention)[0])
