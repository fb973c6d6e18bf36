import pytest

from qplan.target import probe_yaml, system

SHEET = "peak_flops: 1 TFLOP/s, bandwidth: 9 GB/s, memory: 1 GB"


@pytest.fixture(autouse=True)
def _processor(monkeypatch):
    monkeypatch.setattr(system, "cpu_name", lambda: 'Zilog(R) "Z80": #1')


@pytest.mark.parametrize("keys", ["", "backend: auto, threads: 1", "runs_on: CPU, memory: 1 GB"])
def test_auto_is_measured_on_this_machine(load, keys):
    target = load(f"devices: {{cpu: {{{keys}}}}}")
    assert list(target.devices["cpu"].engines) == ["onnx", "openvino", "tvm"]
    assert "fixed rule" not in target.notes[0]


def test_a_probed_file_is_measured_only_on_its_own_processor(load, monkeypatch):
    text = probe_yaml()
    assert load(text).devices["cpu"].timed
    monkeypatch.setattr(system, "cpu_name", lambda: "6502")
    assert not load(text).devices["cpu"].timed


@pytest.mark.parametrize(
    ("keys", "any_level"),
    [("", True), ("host: far", True), ("arch: arm64", True), ("arch: x86-64-v3", False)],
)
def test_another_cpu_has_a_choice_that_is_not_timed(load, keys, any_level):
    hosts = "hosts: {far: {address: 'far.invalid:1'}}\n" if "host" in keys else ""
    target = load(f"{hosts}devices: {{a: {{{SHEET}, {keys}}}}}")
    device = target.devices["a"]
    assert (list(device.engines), device.timed, device.any_level) == (["onnx", "tvm"], False, any_level)
    assert ("TVM builds for any" in target.notes[0]) == any_level


@pytest.mark.parametrize(
    "keys",
    [
        f"{SHEET}, arch: riscv64",
        f"{SHEET}, kind: gpu",
        f"{SHEET}, static_shapes: true",
        "runs_on: QNNExecutionProvider",
    ],
)
def test_elsewhere_auto_is_a_fixed_rule(load, keys):
    target = load(f"devices: {{a: {{{keys}}}}}")
    assert not target.devices["a"].engines
    assert "backend auto is onnx, by a fixed rule" in target.notes[0]


def test_the_last_level_cache_is_the_largest(tmp_path):
    for index, size in enumerate(["32K", "2048K", "512K"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}").mkdir(parents=True)
        (folder / "size").write_text(f"{size}\n")
    assert system.last_level_cache_bytes(tmp_path) == 2 * 2**20
