"""Writes the files around a bundle's stages, and its manifest."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qplan import __version__, report, runtime, templates
from qplan.build.emit import deployment
from qplan.build.emit.stage import Emitted
from qplan.data.plan import Decision
from qplan.data.summary import Summary
from qplan.data.target import Target
from qplan.passes import threads
from qplan.passes.interface import interface
from qplan.passes.program import Program
from qplan.passes.tasks import Task
from qplan.runtime.format import manifest
from qplan.runtime.format.phases import DECODE
from qplan.templates.requirements import installable, requirements_in, rival_builds

_NUMPY, _SERVING = "numpy>=2.2", ("starlette>=1.11.2", "uvicorn>=0.58", "prometheus-client>=0.27")


def describe(
    task: Task, program: Program, decision: Decision, target: Target, stages: Sequence[Emitted], folder: Path
) -> manifest.Manifest:
    """A manifest that is enough to run the stages. The list of files is added when the bundle is finished."""
    plan = decision.plan
    contents = dataclasses.replace(
        interface(program),
        task=task.name,
        stages=[emitted.stage for emitted in stages],
        phases=deployment.phases_of(plan, task.name),
        overlap=plan.overlap,
        groups=plan.microbatches,
    )
    contents = task.describe(contents, program, target.workload, folder)
    if entry := contents.decoder:
        contents = dataclasses.replace(contents, decoder=_suited(entry, decision, target, stages))
    return deployment.described(contents, decision, target)


def _suited(
    entry: manifest.DecoderEntry, decision: Decision, target: Target, stages: Sequence[Emitted]
) -> manifest.DecoderEntry:
    """The settings of generation that depend on the stages' engines."""
    # A long prompt's pieces are whole chunks, so that only the last is padded.
    chunk = math.lcm(*(d.chunk for d in (s.device_in(target) for s in decision.stages) if d.static_shapes))
    decoding = {deployment.stage_name(stage) for plan in decision.plans for stage in plan.phases[DECODE]}
    return dataclasses.replace(
        entry,
        prefill_chunk=max(1, entry.prefill_chunk // chunk) * chunk,
        speculation=all(each.suits_drafts for each in stages if each.stage.name in decoding),
    )


def add_runner(
    task: Task,
    contents: manifest.Manifest,
    stages: Sequence[Emitted],
    summary: Summary,
    folder: Path,
    has_native: bool,
) -> None:
    """Adds all that runs, as it will ship. Until `finish`, the manifest lists no files."""
    data = _manifest(contents, summary.as_dict())
    needs = _needs(contents, stages)
    requirements = needs[None]
    requirements.update(_SERVING, task.requirements(contents))
    if contents.decoder and contents.decoder.draft:  # it may use another engine
        requirements.update(requirements_in(folder / contents.decoder.draft / "requirements.txt"))
    lists = {host: installable(own) for host, own in needs.items()}
    if len(lists) > 1:
        deployment.write_parts(contents, lists, folder)
    # The whole bundle can act as any host, unless their builds of ONNX Runtime exclude each other.
    every = set[str]().union(*needs.values())
    whole = installable(every) if len(rival_builds(every)) < 2 else lists[None]
    extra = {"requirements": whole, "runtime_name": copy_runtime(folder), "usage": task.usage(contents)}
    for name in ("run.py", "requirements.txt", "README.md"):
        (folder / name).write_text(
            templates.render(name, **data, **extra, has_native=has_native), encoding="utf-8"
        )
    mode = (folder / "run.py").stat().st_mode
    (folder / "run.py").chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
    _write_manifest(_manifest(contents, {}), folder)


def finish(
    contents: manifest.Manifest,
    summary: Summary,
    folder: Path,
    listed: Callable[[Path], manifest.File],
) -> dict[str, str]:
    """Adds the summary for readers, and lists the files in the manifest. Returns each one's SHA-256."""
    data = _manifest(contents, summary.as_dict())
    (folder / "report.html").write_text(report.as_page(summary), encoding="utf-8")
    files = files_in(folder)
    data["files"] = {
        path.relative_to(folder).as_posix(): dataclasses.asdict(file)
        for path, file in zip(files, threads.in_order(listed, files, len(files)), strict=True)
    }
    _write_manifest(data, folder)
    return {name: file["sha256"] for name, file in data["files"].items()}


def files_in(folder: Path) -> list[Path]:
    """Those that the manifest lists."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / manifest.FILE)


def _manifest(contents: manifest.Manifest, record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format": manifest.FORMAT,
        "version": manifest.VERSION,
        "qplan": __version__,
        **record,
        **dataclasses.asdict(contents),
    }


def _write_manifest(data: Mapping[str, Any], folder: Path) -> None:
    (folder / manifest.FILE).write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def _needs(contents: manifest.Manifest, stages: Sequence[Emitted]) -> dict[str | None, set[str]]:
    """What the stages need from pip: those of the runner, which is None, and of each host."""
    devices = contents.deployment.devices if contents.deployment else {}
    needs = {
        host: {_NUMPY, *deployment.requirements(contents, host)}
        for host in (None, *(device.host for device in devices.values()))
    }
    for each in stages:
        needs[devices[each.stage.device].host if devices else None].update(each.artifact.requirements)
    return needs


def copy_runtime(folder: Path) -> str:
    """Returns a module name that no other version of the runtime has."""
    source, digest = Path(runtime.__file__).parent, hashlib.sha256()
    for path in sorted(source.rglob("*.py")):
        copy = folder / "runtime" / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content := path.read_bytes())
        digest.update(content)
    return f"qplan_runtime_{digest.hexdigest()[:12]}"
