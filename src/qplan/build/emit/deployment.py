"""What a bundle holds for other hosts, standby plans and sensors."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from qplan import templates
from qplan.data.plan import Decision, Plan, PlannedStage, Standby
from qplan.data.target import Device, Target
from qplan.runtime.engines import cuda_index, on_cpu, spec_of
from qplan.runtime.format import manifest
from qplan.runtime.format.phases import DECODE, PHASES, PREFILL, TaskName
from qplan.runtime.hosts import install, parts

FOR_HOSTS = ("pyzmq>=27.3", "pynacl>=1.6.2")
_NVML = "nvidia-ml-py>=13.620.70"


def stage_name(stage: PlannedStage, rank: int = 0) -> str:
    """Of a group, one member's. A hash tells groups apart, as all their names may not fit in a file's."""
    name = f"{stage.devices[rank]}.{stage.start}-{stage.stop}{'.prefill' if stage.prefill else ''}"
    if not stage.members:
        return name
    members = " ".join(f"{each.device} {each.share}" for each in stage.members)
    return f"{name}.group-{hashlib.sha256(members.encode()).hexdigest()[:8]}"


def phases_of(plan: Plan, task: TaskName) -> dict[str, list[str]]:
    """The names of each phase's stages. Those of prefill that end before decode begins are a third phase."""
    routes = dict(plan.phases)
    if edge := routes[DECODE][0].start if DECODE in routes else 0:
        encode = tuple(stage for stage in routes[PREFILL] if stage.stop <= edge)
        routes = {PHASES[task][0]: encode, PREFILL: routes[PREFILL][len(encode) :], DECODE: routes[DECODE]}
    return {phase: [stage_name(stage) for stage in route] for phase, route in routes.items()}


def home_of(device: Device) -> Path:
    """The folder of its stages. A host's is whole by itself, so that it can be shipped."""
    return Path(*([parts.HOSTS, device.host] if device.host else []), "stages", device.backend)


def described(contents: manifest.Manifest, decision: Decision, target: Target) -> manifest.Manifest:
    used = [target.devices[name] for name in dict.fromkeys(stage.device for stage in contents.stages)]
    if not (decision.standbys or any(device.host or device.sensor for device in used)):
        return contents
    named: dict[str, Decision | Standby] = {"main": decision} | {s.name: s for s in decision.standbys}
    deployment = manifest.Deployment(
        hosts={device.host: target.hosts[device.host] for device in used if device.host},
        devices={d.name: manifest.DeviceEntry(d.host, d.sensor, d.max_temperature_c) for d in used},
        plans=[
            manifest.PlanEntry(
                name, phases_of(each.plan, contents.task), each.prediction.power_w, each.plan.pipeline_chunk
            )
            for name, each in named.items()
        ],
        idle_power_w=sum(e.idle_power_w for group in (target.devices, target.pools) for e in group.values()),
        power_limit_w=target.limits.power_w,
    )
    return dataclasses.replace(contents, deployment=deployment)


def requirements(contents: manifest.Manifest, host: str | None) -> set[str]:
    """What a host needs from pip beside its engines. NVML is for a sensor, or the runner's own GPUs."""
    hosts, devices = (d.hosts, d.devices) if (d := contents.deployment) else ({}, {})
    sensed = any((each.sensor or "").startswith("nvml:") for each in devices.values() if each.host == host)
    metered = host is None and any(
        cuda_index(stage) is not None and not (devices and devices[stage.device].host)
        for stage in contents.stages
    )
    return {*FOR_HOSTS * bool(hosts), *[_NVML] * (sensed or metered)}


def write_parts(contents: manifest.Manifest, needs: Mapping[str | None, Sequence[str]], folder: Path) -> None:
    """Writes each host's requirements and systemd unit. In `needs`, None is the runner."""
    for host, lines in needs.items():
        files = {parts.RUNNER_REQUIREMENTS: templates.render("requirements.txt", requirements=lines)}
        if host:
            own = f"{parts.HOSTS}/{host}"
            files = {
                f"{own}/requirements.txt": files[parts.RUNNER_REQUIREMENTS],
                f"{own}/qplan-{host}.service": _unit(contents, host),
            }
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")


def _unit(contents: manifest.Manifest, host: str) -> str:
    """Its worker's systemd unit, with the right to open the GPUs and NPUs that its stages run on."""
    assert contents.deployment
    own = [stage for stage in contents.stages if contents.deployment.devices[stage.device].host == host]
    used = [stage for stage in own if not on_cpu(stage)]
    nvidia = any(cuda_index(stage) is not None for stage in own)
    special = {group for stage in used if (group := spec_of(stage).groups.get(stage.runs_on))}
    groups = ["video", "render", *sorted(special)] if used else []
    home = f"{install.PREFIX}/{parts.part_name(host)}/current"
    return templates.render("worker.service", host=host, home=home, nvidia=nvidia, groups=groups)
