"""What a supervisor has to work with: a pipeline for each plan, links to the workers, and every sensor."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engines import Engine, open_engine
from ..engines.group import GroupEngine, groups_on
from ..executor.pipeline import Pipeline
from ..format.manifest import Manifest, PlanEntry, digest
from ..hosts.sensors import OwnMeter, Thermometers
from ..links import Links, require_links
from .power import Readings

if TYPE_CHECKING:
    from ..hosts.direct import DirectLinks
    from ..hosts.network import Network


class Resources:
    """Loads every plan's stages, each once. `ports` is added to every worker's port."""

    def __init__(self, folder: Path, manifest: Manifest, slots: int, links: Links, ports: int) -> None:
        deployment = manifest.deployment
        assert deployment
        self._devices = deployment.devices
        self._thermometers, self._meter = Thermometers(manifest, None), OwnMeter(folder, manifest, None)
        here = [stage for stage in manifest.stages if self._devices[stage.device].host is None]
        engines: dict[str, Engine] = {
            stage.name: open_engine(stage, folder, slots, manifest.max_context)
            for stage in here
            if not stage.members
        }
        groups = groups_on(manifest, [stage.name for stage in here], folder, slots)
        engines |= {group.members[0].name: GroupEngine(group) for group in groups if group.is_whole}
        self.network: Network | None = None
        self._direct: DirectLinks | None = None
        kind: type[Pipeline] = Pipeline
        if deployment.hosts:
            require_links()
            from ..hosts.direct import DirectLinks
            from ..hosts.network import Network
            from ..hosts.remote import RemoteEngine, RemotePipeline

            self.network, kind = Network(deployment, digest(folder), slots, links, ports), RemotePipeline
            weakref.finalize(self, self.network.close)
            spread = [group for group in groups if not group.is_whole]
            direct = self._direct = DirectLinks(manifest, self.network, spread)
            engines |= {g.members[0].name: GroupEngine(g, direct.leading) for g in spread if 0 in g.engines}
            for stage in manifest.stages:
                if (host := self._devices[stage.device].host) and not stage.rank:
                    engines[stage.name] = RemoteEngine(stage, direct, host)
        self.pipelines = {
            plan.name: kind(folder, replace(manifest, phases=plan.phases), slots, engines)
            for plan in deployment.plans
        }

    def use(self, plan: PlanEntry) -> None:
        """Starts afresh on it. Whatever the workers still do for an earlier start is stale."""
        if self._direct:
            self._direct.use(plan.name)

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
