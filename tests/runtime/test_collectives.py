"""A group's collectives give the bits of a sum in rank order, and no failure leaves a member waiting."""

import contextlib
import gc
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from fleet import until
from toy_groups import assert_same, group_of, request

from qplan.backends.common.toolchain import EXECUTOR
from qplan.runtime.engines.group import GroupEngine
from qplan.runtime.errors import StageError


def followers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("qplan d")]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_member_gets_the_same_sum_at_any_length(tmp_path_factory, size, monkeypatch):
    """The longest is many times what a socket holds, and the others lie around the records' edges."""
    group, sums = group_of(tmp_path_factory, size), []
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
def test_a_failed_member_is_named_and_the_next_pass_is_right(tmp_path_factory, failing):
    engine = GroupEngine(group_of(tmp_path_factory, 3))
    with pytest.raises(StageError, match=f"stage s{failing} .* failed: the wish") as caught:
        engine.step(request(3, 50_000, failing=failing)[0])
    assert caught.value.devices == [f"d{failing}"]
    inputs, expected = request(3, 50_000)
    assert_same(engine.step(inputs), expected)


def test_a_member_that_fails_after_its_last_exchange_still_fails_the_pass(tmp_path_factory):
    @contextlib.contextmanager
    def guard(*_):
        yield
        raise OSError("its weights have changed")

    with pytest.raises(StageError, match=r"stage s1 .* its weights have changed"):
        GroupEngine(group_of(tmp_path_factory, 2, guard=guard)).step(request(2, 8)[0])


def test_a_member_cannot_run_alone_and_its_threads_end_with_the_group(tmp_path_factory):
    inputs, _ = request(2, 8)
    with pytest.raises(StageError, match="cannot run alone"):
        group_of(tmp_path_factory, 2).engines[0].step(inputs)
    gc.collect()
    until(lambda: not followers())
    (engine := GroupEngine(group_of(tmp_path_factory, 2))).step(inputs)
    assert followers()
    del engine
    until(lambda: not followers())


@pytest.mark.skipif(not shutil.which("cc"), reason="the sanitisers need the system's C compiler")
def test_fuzzed_records_are_refused_and_stay_within_their_buffers(tmp_path):
    flags = ["-O1", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall"]
    flags += ["-U_FORTIFY_SOURCE", "-Wl,--wrap=send,--wrap=recv,--wrap=poll", f"-I{EXECUTOR}"]
    sources, program = [Path(__file__).with_name("links_fuzz.c"), *EXECUTOR.glob("*.c")], tmp_path / "fuzz"
    subprocess.run(["cc", *flags, *sources, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
