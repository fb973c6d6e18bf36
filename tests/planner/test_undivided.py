"""What a plan says of the work that a group does not divide, and what unlike members add to it."""

from dataclasses import replace

from qplan.data.grain import Grain
from qplan.data.groups import Member
from qplan.data.profile import CacheCost, Division, Layer, Profile, Scaled, Step
from qplan.planner.cost.exchange import traffic
from qplan.planner.cost.group import Group, MemberLayers
from qplan.planner.undivided import on_undivided

WEIGHTS = Scaled(1e6)
# Four heads on two KV heads.
ATTENTION = Layer(
    "attention",
    Scaled(),
    WEIGHTS,
    caches=(CacheCost(1, 100, heads=4),),
    divisions=(Division(Grain(4, 2, 1), Scaled(), WEIGHTS, {}, has_state=True),),
    exchanges=(Scaled(per_token=64),),
)


def notes(layers, count, stop=None):
    profile, members = Profile(tuple(layers), True), tuple(Member(x, 1 / count) for x in "abcde"[:count])
    group = Group(members, MemberLayers(profile).of(members), None)
    return "\n".join(on_undivided(group, 0, stop or len(layers), profile))


def test_the_notes_name_repeated_weights_and_caches_idle_members_and_cuts_inside_a_branch():
    assert not notes([ATTENTION], 2)
    assert "hold 2 times the KV cache" in notes([ATTENTION], 4)
    assert "gets no heads, columns or experts of attention and 1 more" in notes([ATTENTION] * 2, 5)
    whole = notes([ATTENTION, Layer("other", Scaled(), WEIGHTS)], 2)
    assert "50% of the weights" in whole and whole.endswith("in other")
    layers = replace(ATTENTION, ends_divided=True), ATTENTION
    assert not notes(layers, 2)
    assert "the cut after attention is inside a branch" in notes(layers, 2, stop=1)


def test_only_members_that_round_unalike_pay_to_agree():
    layers, passes = [ATTENTION, replace(ATTENTION, agreements=(Scaled(per_token=8),))], [(Step(), 1)]
    assert traffic(layers, passes, 2, alike=True).rounds.tolist() == [[1, 1]]
    assert traffic(layers, passes, 2, alike=False).rounds.tolist() == [[1, 2]]
