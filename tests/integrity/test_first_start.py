"""Hashes and the known answer are checked once, and again when anything that they rest on changes."""

import os
from unittest import mock

import pytest
from harness import refusal, run_py
from installs import largest, spoil_known_answer, zero_in_place

from qplan.runtime import Bundle, BundleError, check
from qplan.runtime.cli import main
from qplan.runtime.errors import WrongResultError
from qplan.runtime.format.manifest import File
from qplan.runtime.integrity import files, hardware, memo


def start(folder):
    """The files that it hashed, but for the manifest; and how often it tried the known answer."""
    with (
        mock.patch.object(File, "of", wraps=File.of) as hashing,
        mock.patch.object(check, "check_plan", wraps=check.check_plan) as trying,
    ):
        assert len(Bundle(folder).generate("Hi", max_new_tokens=2, ignore_eos=True).ids) == 2
    return {call.args[0] for call in hashing.call_args_list} - {folder / "manifest.json"}, trying.call_count


def test_only_the_first_start_checks_and_it_writes_nothing_into_the_bundle(folder):
    before = sorted(folder.rglob("*"))
    assert start(folder) == ({folder / name for name in Bundle(folder).manifest.files}, 1)
    assert start(folder) == (set(), 0)
    assert sorted(folder.rglob("*")) == before
    (weights := largest(folder, "stages/**/*")).touch()
    assert [start(folder), start(folder)] == [({weights}, 0), (set(), 0)]


@pytest.mark.parametrize(
    "pattern", ["stages/onnx/**/*", "stages/openvino/*", "stages/tvm/weights/*", "*.jinja", "tokenizer.json"]
)
def test_a_file_zeroed_in_place_is_refused_at_every_start(folder, pattern):
    start(folder)
    zero_in_place(path := largest(folder, pattern))
    for _ in range(2):
        with pytest.raises(BundleError, match=f"{path.name}: its SHA-256"):
            start(folder)


@pytest.mark.parametrize("name", ["stages/tvm/weights/*", "runtime/bundle.py", "runtime/cli/generate.py"])
def test_the_command_refuses_it_too(folder, name):
    zero_in_place(largest(folder, name))
    assert "copy" in refusal(run_py(folder, "generate", "--ids", "5,6"))


def test_damage_that_only_check_can_see_stays_refused(folder, monkeypatch):
    monkeypatch.setattr(files, "stamp_of", lambda status: (status.st_size, 1, 1))  # as a failing card's
    start(folder)
    zero_in_place(largest(folder, "stages/tvm/weights/*"))
    assert main(folder, ["check"]) == 2
    with pytest.raises(BundleError, match="SHA-256"):
        start(folder)


def test_a_stamp_is_trusted_only_once_the_clock_has_moved_on():
    fine, whole = 1_700_000_000_123_456_789, 1_700_000_000 * 10**9
    assert [files._is_settled((1, 0, fine), fine + ns) for ns in (10**6, 10**8)] == [False, True]
    assert [files._is_settled((1, 0, whole), whole + ns) for ns in (10**9, 3 * 10**9)] == [False, True]
    assert files._is_settled((1, 0, fine), 0)  # a board that has no clock


def test_with_no_home_it_remembers_in_a_folder_that_only_this_user_can_write(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert start(folder)[1] == 1 and start(folder) == (set(), 0)
    next(tmp_path.glob("qplan-checked-*")).chmod(0o777)
    assert [start(folder)[1], start(folder)[1]] == [1, 1]


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1}'])
def test_a_damaged_memo_only_costs_time(folder, tmp_path, monkeypatch, content):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(folder)
    (record,) = tmp_path.glob("qplan/checked/*")
    record.write_text(content)
    assert start(folder)[1] == 1 and start(folder) == (set(), 0)


def test_memos_go_with_their_bundles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for folder in (tmp_path / "gone", tmp_path):
        assert memo.Memo(folder, "digest").save()
    assert len(list(tmp_path.glob("qplan/checked/*"))) == 1


@pytest.mark.parametrize("change", ["processor", "engine"])
def test_another_machine_checks_the_known_answer_again(folder, monkeypatch, change):
    start(folder)
    with monkeypatch.context() as patch:
        if change == "processor":
            patch.setattr(hardware, "_head", lambda _: "Features\t: fp asimd\nCPU part\t: 0xd0b\n")
        else:
            patch.setattr("onnxruntime.__version__", "99.0")
        assert [start(folder), start(folder)] == [(set(), 1), (set(), 0)]
    assert start(folder) == (set(), 0)


def test_hardware_that_gives_another_answer_is_refused_at_every_start(folder):
    spoil_known_answer(folder)
    with pytest.raises(WrongResultError, match="on this hardware, for the known input"):
        start(folder)
    for command in (["generate", "--ids", "5"], ["serve", "--port", "0"]):
        assert "differs from PyTorch" in refusal(run_py(folder, *command), status=4)
