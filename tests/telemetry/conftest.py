from types import SimpleNamespace

import pynvml
import pytest

from qplan.runtime.telemetry import nvml


@pytest.fixture
def gpu(monkeypatch):
    """The real binding over a pretended driver. Returns its first GPU's readings; None is unsupported.

    `cuda` gives CUDA's GPUs by NVML's numbers. `others` may hold the readings of more GPUs.
    """
    readings = {
        "TemperatureV": 61,
        "Temperature": None,
        "TotalEnergyConsumption": 5_000_000,
        "PowerUsage": 30_000,
    }
    names = [*readings]
    readings |= {"cuda": [0], "others": [], "instant": None}

    def handle(index):
        if index > len(readings["others"]):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return index

    def reader(name):
        def read(handle, *sensor):
            assert sensor == (pynvml.NVML_TEMPERATURE_GPU,) * name.startswith("Temperature")
            if (value := [readings, *readings["others"]][handle][name]) is None:
                old = name == "TemperatureV"
                raise pynvml.NVMLError(
                    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND if old else pynvml.NVML_ERROR_NOT_SUPPORTED
                )
            return value

        return read

    def fields(handle, ids):
        assert ids == [pynvml.NVML_FI_DEV_POWER_INSTANT]
        field, value = pynvml.c_nvmlFieldValue_t(), [readings, *readings["others"]][handle]["instant"]
        field.nvmlReturn, field.value.uiVal = (0, value) if value else (pynvml.NVML_ERROR_NOT_SUPPORTED, 0)
        return [field]

    def cuda_device(pointer, ordinal):
        pointer[0] = ordinal
        return 0 if ordinal < len(readings["cuda"]) else 101

    def bus_id(text, size, device):
        text.value = f"0000:{readings['cuda'][device.value]:02X}:00.0".encode()[: size - 1]
        return 0

    cuda = SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=cuda_device, cuDeviceGetPCIBusId=bus_id)
    monkeypatch.setattr(nvml, "_driver", lambda: cuda)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", lambda bus: int(bus.split(":")[1], 16))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetIndex", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetFieldValues", fields)
    for name in names:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", reader(name))
    return readings
