import os
import sys

import pytest

from qplan.runtime.format import manifest
from qplan.runtime.hosts.sensors import Thermometers
from qplan.runtime.telemetry.sensors import AsleepError, SensorError, open_sensor


def test_a_file_is_read_afresh_in_millidegrees(tmp_path):
    read = open_sensor(str(path := tmp_path / "temp"))
    for text, celsius in (("45250\n", 45.25), ("99000", 99), ("-5000\r\n", -5), ("70000.0", 70)):
        path.write_text(text)
        assert read() == celsius


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\xff\x00", "one number"),
        (b"nan", "one number"),
        (b"45000 46000", "one number"),
        (b"0", "off"),
        (b"-273000", "off"),
        (b"2147483647", "off"),
        (b"85", "45 °C is written 45000"),
    ],
)
def test_a_broken_sensor_is_never_cold(tmp_path, content, cause):
    path = tmp_path / "temp"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SensorError, match=f"{path}: .*{cause}"):
        open_sensor(str(path))()


def test_a_power_gated_zone_is_asleep(tmp_path, monkeypatch):
    def again(*_):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    (path := tmp_path / "temp").write_text("-256000\n")
    with pytest.raises(AsleepError):
        open_sensor(str(path))()
    path.write_text("45000\n")
    with monkeypatch.context() as patch, pytest.raises(AsleepError):
        patch.setattr(os, "read", again)
        open_sensor(str(path))()


def test_a_pipe_or_a_folder_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(SensorError, match=str(path)):
            open_sensor(str(path))()


def test_nvml_gives_whole_degrees_and_names_a_missing_gpu(gpu, monkeypatch):
    assert open_sensor("nvml:0")() == 61
    with pytest.raises(SensorError, match=r"nvml:1: .*nvidia-smi"):
        open_sensor("nvml:1")()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(SensorError, match="pip install nvidia-ml-py"):
        open_sensor("nvml:0")()


def test_an_older_driver_is_read_by_the_deprecated_call(gpu):
    gpu["TemperatureV"], gpu["Temperature"] = None, 55
    assert open_sensor("nvml:0")() == 55


def test_a_cuda_devices_sensor_reads_that_gpu_where_the_orders_differ(gpu):
    gpu["cuda"], gpu["others"] = [1, 0], [{"TemperatureV": 88}]
    stage = manifest.StageEntry("s", "a", "onnx", "CUDAExecutionProvider", None, "", [], [], [], {})
    deployment = manifest.Deployment({}, {"a": manifest.DeviceEntry(None, "nvml:0", 90)}, [], 0.0, None)
    contents = manifest.Manifest([], {}, [], None, [stage], {}, {}, deployment=deployment)
    assert Thermometers(contents, None).read() == ({"a": 88}, {})
