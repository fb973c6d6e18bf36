"""A group's collectives give the bits of a sum in rank order, and no failure leaves a member waiting."""

import contextlib
import gc
import threading

import pytest
import toy_groups
from fleet import until
from toy_groups import assert_same, request

from qplan.runtime.engines import open_engine
from qplan.runtime.engines.group import Group, GroupEngine
from qplan.runtime.errors import StageError


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return folder, toy_groups.build(folder)


def group_of(toy, size, ranks=None, **options):
    manifest = toy_groups.manifest_of(toy[1], size)
    here = [manifest.stages[rank].name for rank in ranks or range(size)]
    return Group(manifest, manifest.stages[0], here, toy[0], 1, **options)


def followers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("qplan d")]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_member_gets_the_same_sum_at_any_length(toy, size, monkeypatch):
    """The longest is many times what a socket holds, and the others lie around the records' edges."""
    group, sums = group_of(toy, size), []
    for engine in group.engines.values():

        def step(*arguments, step=engine.step):
            sums.append((outputs := step(*arguments))["out.sum"].tobytes())
            return outputs

        monkeypatch.setattr(engine, "step", step)
    engine = GroupEngine(group)
    for seed, length in enumerate([1, 3, 576, 3100, 16383, 16384, 16385, 16384 * size + 1, 400_001]):
        inputs, expected = request(size, length, seed)
        assert_same(engine.step(inputs), expected)
        assert sums == [expected["out.sum"].tobytes()] * size
        sums.clear()


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failed_member_is_named_and_the_next_pass_is_right(toy, failing):
    engine = GroupEngine(group_of(toy, 3))
    with pytest.raises(StageError, match=f"stage s{failing} .* failed: the wish") as caught:
        engine.step(request(3, 50_000, failing=failing)[0])
    assert caught.value.devices == [f"d{failing}"]
    inputs, expected = request(3, 50_000)
    assert_same(engine.step(inputs), expected)


def test_a_member_that_fails_after_its_last_exchange_still_fails_the_pass(toy):
    @contextlib.contextmanager
    def guard(*_):
        yield
        raise OSError("its weights have changed")

    with pytest.raises(StageError, match=r"stage s1 .* its weights have changed"):
        GroupEngine(group_of(toy, 2, guard=guard)).step(request(2, 8)[0])


def test_a_member_cannot_run_alone_and_its_threads_end_with_the_group(toy):
    inputs, _ = request(2, 8)
    with pytest.raises(StageError, match="cannot run alone"):
        open_engine(toy_groups.manifest_of(toy[1], 2).stages[0], toy[0], 1, 0).step(inputs)
    gc.collect()
    until(lambda: not followers())
    (engine := GroupEngine(group_of(toy, 2))).step(inputs)
    assert followers()
    del engine
    until(lambda: not followers())
