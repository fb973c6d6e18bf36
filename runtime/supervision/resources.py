"""What a supervisor has to work with: a pipeline for each plan, links to the workers, and every sensor."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engines import Engine
from ..engines.group import open_stage
from ..errors import require
from ..executor.pipeline import Pipeline
from ..format.manifest import Manifest, digest
from ..hosts.sensors import OwnMeter, Thermometers
from ..links import Links
from .power import Readings

if TYPE_CHECKING:
    from ..hosts.network import Network


class Resources:
    """Loads every plan's stages, each once. `ports` is added to every worker's port."""

    def __init__(self, folder: Path, manifest: Manifest, slots: int, links: Links, ports: int) -> None:
        deployment = manifest.deployment
        assert deployment
        self._devices = deployment.devices
        self._thermometers, self._meter = Thermometers(manifest, None), OwnMeter(folder, manifest, None)
        engines: dict[str, Engine] = {
            stage.name: open_stage(manifest, stage, folder, slots)
            for stage in manifest.stages
            if self._devices[stage.device].host is None and not stage.rank
        }
        self.network: Network | None = None
        kind: type[Pipeline] = Pipeline
        if deployment.hosts:
            require("zmq")
            from ..hosts.network import Network
            from ..hosts.remote import RemoteEngine, RemotePipeline

            self.network, kind = Network(deployment, digest(folder), slots, links, ports), RemotePipeline
            weakref.finalize(self, self.network.close)
            for stage in manifest.stages:
                if host := self._devices[stage.device].host:
                    engines[stage.name] = RemoteEngine(stage, self.network, host)
        self.pipelines = {
            plan.name: kind(folder, replace(manifest, phases=plan.phases), slots, engines)
            for plan in deployment.plans
        }

    def down(self) -> Mapping[str, str]:
        """By device, why it cannot be reached."""
        return self.network.down() if self.network else {}

    def read_sensors(self) -> tuple[dict[str, float], dict[str, str]]:
        """Temperatures, and broken sensors. A worker's are from its last answer; it is asked again."""
        temperatures, broken = self._thermometers.read()
        self._meter.read()
        if self.network:
            self.network.ask()
            for status in self.network.statuses().values():
                temperatures |= status.temperatures
                broken |= status.broken
        return {name: degrees for name, degrees in temperatures.items() if name in self._devices}, broken

    def read_meters(self) -> Readings:
        """As of the last `read_sensors`."""
        readings: Readings = {None: self._meter.latest} if self._meter.has_devices else {}
        statuses = self.network.statuses() if self.network else {}
        return {**readings, **{host: status.energy for host, status in statuses.items()}}
