"""An NVIDIA GPU's sensors, through the driver's management library."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import BundleError, require
from .sysfs import SensorError

_DIE = 0  # NVML_TEMPERATURE_GPU
_INSTANT_POWER = 186  # NVML_FI_DEV_POWER_INSTANT
_log = logging.getLogger("qplan")


class Figures(NamedTuple):
    """A GPU's peaks, as its driver states them."""

    name: str
    flops: float  # in fp32
    bytes_s: float
    memory_bytes: int
    limit_w: float


class Gpu:
    """`index` is NVML's, as `nvidia-smi` prints it. The library is opened by the first reading.

    With `cuda`, it is the GPU that CUDA knows by that number, even if NVML's `index` is another.
    """

    def __init__(self, index: int, cuda: int | None = None) -> None:
        self.name, self._index, self._cuda = f"nvml:{index}", index, cuda
        self._handle: Any = None

    def celsius(self) -> float:
        with _nvml(self.name) as nvml:
            try:
                return float(nvml.nvmlDeviceGetTemperatureV(self._opened(nvml), _DIE))
            except nvml.NVMLError_FunctionNotFound:  # an older driver has only the deprecated call
                return float(nvml.nvmlDeviceGetTemperature(self._handle, _DIE))

    def joules(self) -> float:
        """Since the driver was loaded. Only Volta and later count them."""
        with _nvml(self.name) as nvml:
            return float(nvml.nvmlDeviceGetTotalEnergyConsumption(self._opened(nvml))) / 1e3

    def watts(self) -> float:
        """At this instant if the driver tells that. From Ampere on, its usual figure is a second's mean."""
        with _nvml(self.name) as nvml:
            handle = self._opened(nvml)
            with contextlib.suppress(nvml.NVMLError):
                (field,) = nvml.nvmlDeviceGetFieldValues(handle, [_INSTANT_POWER])
                if field.nvmlReturn == nvml.NVML_SUCCESS:
                    return float(field.value.uiVal) / 1e3
            return float(nvml.nvmlDeviceGetPowerUsage(handle)) / 1e3

    def figures(self) -> Figures:
        with _nvml(self.name) as nvml:
            handle = self._opened(nvml)
            cores, bus_bits = nvml.nvmlDeviceGetNumGpuCores(handle), nvml.nvmlDeviceGetMemoryBusWidth(handle)
            core_hz, memory_hz = (
                1e6 * nvml.nvmlDeviceGetMaxClockInfo(handle, clock)
                for clock in (nvml.NVML_CLOCK_SM, nvml.NVML_CLOCK_MEM)
            )
            return Figures(
                name=nvml.nvmlDeviceGetName(handle),
                flops=2 * cores * core_hz,  # a multiplication and an addition in each cycle
                bytes_s=2 * bus_bits / 8 * memory_hz,  # on both edges of the clock
                memory_bytes=nvml.nvmlDeviceGetMemoryInfo(handle).total,
                limit_w=nvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1e3,
            )

    def _opened(self, nvml: Any) -> Any:
        if self._handle is None:
            index = self._index if self._cuda is None else index_in_nvml(self._cuda)
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
            if index != self._index:
                _log.warning("CUDA's GPU %d is nvml:%d, which is read for %s", self._cuda, index, self.name)
        return self._handle


def index_in_nvml(cuda: int) -> int:
    """NVML's number for a GPU of CUDA's, which puts the fastest first and skips those that are hidden."""
    with _nvml(f"CUDA's GPU {cuda}") as nvml:
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByPciBusId(_bus_id(cuda))))


def _bus_id(cuda: int) -> str:
    try:
        driver = _driver()
    except OSError as error:
        raise SensorError(f"CUDA's GPU {cuda}: {error}; install NVIDIA's driver") from error
    device, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.pointer(device), cuda)
        or driver.cuDeviceGetPCIBusId(text, len(text), device)
    ):
        raise SensorError(
            f"CUDA's GPU {cuda}: CUDA answers with error {status}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return text.value.decode()


def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def _nvml(place: str) -> Iterator[Any]:
    """The library, with its errors raised as ours."""
    try:
        library = require("pynvml")
    except BundleError as error:
        raise SensorError(f"{place}: NVML cannot be imported; run: pip install nvidia-ml-py") from error
    try:
        yield library
    except library.NVMLError as error:
        raise SensorError(f"{place}: {error}; check that nvidia-smi lists this GPU") from error
