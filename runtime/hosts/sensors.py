"""The sensors and the energy meter of the devices in this process, be it a worker or the runner."""

import logging
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ..engines import cuda_index
from ..format.manifest import Manifest
from ..telemetry.energy import METERED, open_energy
from ..telemetry.sensors import AsleepError, SensorError, open_sensor

_BOOT = Path("/proc/sys/kernel/random/boot_id")
_LONGEST_STILL_S = 1.0  # counters move at least ten times a second, even on an idle machine
_log = logging.getLogger("qplan")


@dataclass(frozen=True)
class SensorReading:
    meter: str  # workers that share a machine read the same one
    joules: float  # since its process opened it
    seconds: float  # by that machine's clock, since a reading reaches the runner late

    def follows(self, before: "SensorReading") -> bool:
        """Not if its process has restarted, or its machine, whose clock then starts again too."""
        return self.meter == before.meter and self.joules >= before.joules


class Thermometers:
    def __init__(self, manifest: Manifest, host: str | None) -> None:
        assert manifest.deployment
        gpus = {stage.device: cuda_index(stage) for stage in manifest.stages}
        self._sensors = {
            name: open_sensor(device.sensor, gpus.get(name))
            for name, device in manifest.deployment.devices.items()
            if device.sensor and device.host == host
        }

    def read(self) -> tuple[dict[str, float], dict[str, str]]:
        """By device: its temperature in °C, or else why there is none. One that is asleep is in neither."""
        temperatures, broken = {}, {}
        for name, celsius in self._sensors.items():
            try:
                temperatures[name] = celsius()
            except AsleepError:
                continue
            except SensorError as error:
                broken[name] = str(error)
        return temperatures, broken


class OwnMeter:
    """For the devices in this process. It is opened only if there is a limit to keep."""

    def __init__(self, folder: Path, manifest: Manifest, host: str | None) -> None:
        deployment = manifest.deployment
        assert deployment
        own = [stage for stage in manifest.stages if deployment.devices[stage.device].host == host]
        self.has_devices, self._energy = bool(own), None
        self.latest: SensorReading | None = None
        self._moved_s = 0.0
        if own and deployment.power_limit_w is not None:
            energy = open_energy(folder, replace(manifest, stages=own, deployment=None))
            self._energy = energy if energy.basis == METERED else None
            self._name = f"{energy.source} on {_machine()}"

    def read(self) -> SensorReading | None:
        try:
            if self._energy:
                self.latest = self._moving(SensorReading(self._name, self._energy.joules(), time.monotonic()))
        except SensorError as error:
            _log.warning("%s; from now on, limits.power is kept by the predicted watts", error)
            self.latest = self._energy = None
        return self.latest

    def _moving(self, now: SensorReading) -> SensorReading:
        """A counter that stands still, as a virtual machine's may, would pass for 0 W and lift the limit."""
        if not self.latest or now.joules != self.latest.joules:
            self._moved_s = now.seconds
        elif now.seconds - self._moved_s > _LONGEST_STILL_S:
            raise SensorError(f"{now.meter}: its count of energy stands still")
        return now


def _machine() -> str:
    """Boards from one image share their name, and containers on one board do not."""
    return _BOOT.read_text().strip() if _BOOT.exists() else socket.gethostname()
