"""Standby plans and sensors, with every device in the runner's process."""

import gc
import json
import weakref

import pytest
from fleet import until, write_target
from harness import compile_to, engines_of, executor_of, failing, refusal, run_py

from qplan.runtime import Bundle, BundleError, bench
from qplan.runtime.supervision import governor, supervisor

OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "speculation": False}


@pytest.fixture(scope="module")
def folder(decoder_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("sensed")
    devices = {name: {"backend": "onnx", "max_temperature": 100, "sensor": str(home / name)} for name in "ab"}
    return compile_to(
        home / "bundle", decoder_folder("llama"), "a", target=write_target(home / "edge.yaml", {}, devices)
    )


@pytest.fixture
def heat(folder, monkeypatch):
    monkeypatch.setattr(governor, "READ_EVERY_S", 1e-4)

    def write(**texts):
        for name, text in texts.items():
            (folder.parent / name).write_text(str(text))

    write(a=40_000, b=40_000)
    return write


def test_heat_switches_the_plan_with_hysteresis_and_leaves_the_answer(folder, heat, log):
    model = Bundle(folder)
    expected, batch, used = model.generate([3], **OPTIONS).ids, model.batch(1), ""
    batch.add(answers := model.answers([3], **OPTIONS))
    for celsius in (40, 92, 92, 94, 99, 92, 87, 85, 92, 93, 40, 40):
        heat(a=celsius * 1000)
        batch.step()
        used += executor_of(model).devices[0]
    assert (used, answers[0].ids, executor_of(model).switches) == ("aaabbbbaabaa", expected, 4)
    assert log[0] == "switching from the plan 'main' to 'without a': a is at 94 of 100 °C (Φ 0.28)"
    assert executor_of(model).temperatures == {"a": 40, "b": 40}


@pytest.mark.parametrize("text", ["", "0", "cold", "45", None])
def test_a_broken_sensor_is_reported_and_never_read_as_cold(folder, heat, log, text):
    heat(a=text)
    if text is None:
        (folder.parent / "a").unlink()
    model = Bundle(folder)
    assert (model.generate([3], **OPTIONS).devices, executor_of(model).temperatures) == (["b"], {"b": 40})
    assert sum("counts as hot" in line and str(folder.parent / "a") in line for line in log) == 1


def test_a_device_whose_sensor_is_asleep_is_used(folder, heat, log):
    heat(a=99_000)
    assert (model := Bundle(folder)).generate([3], **OPTIONS).devices == ["b"]
    heat(a=-256_000)  # as an Orin's GPU does once it is left alone
    assert (model.generate([3], **OPTIONS).devices, executor_of(model).temperatures) == (["a"], {"b": 40})
    assert not any("broken" in line for line in log) and run_py(folder, "check").returncode == 0


@pytest.mark.parametrize(("celsius", "standby"), [(40, False), (95, True)])
def test_a_standbys_times_are_not_taken_for_the_main_plans(folder, heat, celsius, standby):
    heat(a=celsius * 1000)
    result = bench.bench(Bundle(folder), runs=1)
    assert (result["predicted"] is None, result["calibration"] is None) == (standby, standby)
    assert any("a standby plan ran" in line for line in bench.describe(result)) == standby


def test_engines_are_freed_at_once_when_more_slots_replace_them(folder, heat):
    model = Bundle(folder)
    model.generate([3], **OPTIONS)
    earlier = weakref.ref(engines_of(model)[0])
    gc.disable()
    try:
        model.batch(2)
        assert earlier() is None
    finally:
        gc.enable()


def test_check_fails_on_a_broken_sensor(folder, heat):
    assert json.loads(run_py(folder, "generate", "--ids", "3", "--json").stdout)["devices"] == ["a"]
    heat(b="")
    assert str(folder.parent / "b") in refusal(run_py(folder, "check"))


def test_with_every_device_hot_it_rests_between_passes(folder, heat, log, monkeypatch):
    heat(a=96_000, b=96_000)
    monkeypatch.setattr(governor, "_LEAST_BURST_S", 1e-6)
    rests, sleep = [], supervisor.time.sleep
    monkeypatch.setattr(supervisor.time, "sleep", lambda seconds: rests.append(seconds) or sleep(seconds))
    assert Bundle(folder).generate([3], **OPTIONS).devices == ["a"]
    assert rests
    assert log == ["pacing the work: a is at 96 of 100 °C (Φ 0.24)"]


def test_an_engines_error_moves_on_and_a_callers_does_not(folder, heat):
    model = Bundle(folder)
    expected = model.generate([3], **OPTIONS).ids
    with pytest.raises(BundleError, match="outside the vocabulary"):
        executor_of(model).prefill(0, [10**6])
    assert executor_of(model).switches == 0
    with failing(engines_of(model)[0]):
        found = model.generate([3], **OPTIONS)
        assert (found.ids, found.devices) == (expected, ["b"])
        with failing(engines_of(model)[0]), pytest.raises(BundleError, match="failed: division by zero"):
            model.generate([3])
    until(lambda: model.generate([3], **OPTIONS).ids == expected)
