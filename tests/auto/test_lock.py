import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qplan.build.autotune import lock, timing
from qplan.data.machine import Gains, Machine, ProbedRates
from qplan.errors import QplanError
from qplan.target import machine


def entry(graph="a", seconds=1.0, failed=None):
    key = {
        **dict.fromkeys(("cache", "prompt_tokens", "new_tokens", "max_context")),
        **{"graph": graph, "weights": "fp32", "processor": "Z80", "arch": "z", "threads": 1, "qplan": "1"},
        "activations": "fp32",
        "engines": {"onnx": "1", "tvm": "2"},
    }
    figures = {"phases": {"forward": {"seconds": seconds, "noise_s": 0.0}}, "export_s": 0.0, "import_s": 0.0}
    return lock.LockEntry(key=key, layers_tried=3, measured={"onnx": figures}, failed=failed or {})


def holding(*entries):
    return lock.Lock(entries=list(entries))


Z80 = lock.Probed.of(
    Machine("Z80", "z", 1, 2**16, ProbedRates(4e6, 1e6), ProbedRates(4e6, 1e6), Gains(1.0, 2.0, 3.0))
)
VALID = lock.render(lock.Lock(machines=[Z80], entries=[entry()]))
entries = st.builds(entry, st.text(), st.floats(0, 1e9), st.dictionaries(st.just("tvm"), st.text()))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def read_or_refused(content):
    try:
        found = lock.parse(content, "my.lock")
    except QplanError as error:
        assert str(error).startswith("my.lock: ") and "--lock" in str(error) and "\n" not in str(error)
    else:
        assert lock.parse(lock.render(found), "my.lock") == found


@given(st.lists(entries, max_size=4, unique_by=lambda item: item.key.graph))
def test_entries_survive_in_any_order(items):
    content = lock.render(holding(*items))
    assert content == lock.render(holding(*items[::-1]))
    assert {e.key.graph: e for e in lock.parse(content, "").entries} == {e.key.graph: e for e in items}


@given(st.integers(0, len(VALID)), st.integers(0, 20), st.binary(max_size=8))
def test_damaged_bytes_are_read_or_refused(start, length, insert):
    read_or_refused(VALID[:start] + insert + VALID[start + length :])


@given(st.data(), json_values)
def test_any_value_anywhere_is_read_or_refused(data, replacement):
    parent = root = json.loads(VALID)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5))):
            break
        parent = parent[key]
    parent[key] = replacement
    read_or_refused(json.dumps(root).encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (VALID[:-20], "not valid JSON at line"),
        (b'{"lockfileVersion": 3}', "not a qplan lock file"),
        (VALID.replace(b'"version": 2', b'"version": 3'), "version 3, .* upgrade qplan"),
        (
            VALID.replace(b'"seconds": 1.0', b'"seconds": NaN'),
            "entries.0.measured.onnx.phases.forward.seconds",
        ),
        (VALID.replace(b'"forward"', b'"decode"'), "do not go with the key"),
        (VALID.replace(b'"failed": {}', b'"failed": {"onnx": ""}'), "every engine"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_is_not_overwritten(tmp_path, content, message):
    (path := tmp_path / "qplan.lock").write_bytes(content)
    with pytest.raises(QplanError, match=message):
        lock.update(path, holding(entry()))
    assert path.read_bytes() == content


def test_a_machine_is_recalled_with_its_gains_or_from_version_1_without(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "identity", lambda: Z80.identity)
    (path := tmp_path / "qplan.lock").write_bytes(VALID)
    assert lock.this_machine(path, False)[0].gains == Gains(1.0, 2.0, 3.0)

    old = {**json.loads(VALID), "version": 1}
    del old["machines"][0]["gains"]
    path.write_text(text := json.dumps(old))
    found, _ = lock.this_machine(path, False)
    assert (found.rates, found.gains) == (ProbedRates(4e6, 1e6), None)
    assert "reused" in lock.keep(path, lock.Lock(machines=[lock.Probed.of(found)], entries=[entry()]))[0]
    assert path.read_text() == text


def test_only_a_plain_file_is_a_lock_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(QplanError, match="not a qplan lock file"):
            lock.read(path)


def test_an_update_replaces_its_own_entry_and_keeps_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "qplan.lock")
    for item in (entry("a"), entry("b"), entry("a", 2.0)):
        lock.update(link, holding(item))
    assert lock.read(tmp_path / "qplan.lock") == holding(entry("a", 2.0), entry("b"))


def test_an_interrupted_update_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (path := tmp_path / "qplan.lock").write_bytes(VALID)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lock.update(path, holding(entry("b")))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], VALID)


def test_the_fastest_round_ranks_an_engine_and_the_median_predicts_its_time():
    measured = timing.summarise([{"forward": seconds} for seconds in (3.0, 1.0, 90.0, 4.0, 2.0)])
    assert measured.timing.request_s(0) == 1.0
    assert measured.usual_s == {"forward": 3.0}
