"""Writes the files around a bundle's stages, and its manifest."""

import dataclasses
import hashlib
import importlib.metadata
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qplan import __version__, report, runtime, templates
from qplan.build.emit import deployment, images, seq2seq, texts
from qplan.build.emit.stage import Emitted
from qplan.build.verify import installed
from qplan.data.inputs import Axis, axes_of
from qplan.data.plan import Decision
from qplan.data.target import PREFILL_CHUNK, Target, Workload
from qplan.errors import QplanError
from qplan.passes import threads
from qplan.passes.canonical.lookups import index_limits
from qplan.passes.canonical.non_finite import refused_values
from qplan.passes.model import Decoder, Model
from qplan.passes.program import Program
from qplan.runtime.format import manifest

_NUMPY, _SERVING = "numpy>=2.2", ("starlette>=1.11.2", "uvicorn>=0.58", "prometheus-client>=0.27")


def interface(program: Program) -> manifest.Manifest:
    """A manifest of the model's inputs and outputs alone."""
    inputs, limits = () if program.decoder else program.inputs, index_limits(program)
    if program.source:
        inputs, limits = (
            (program.source,),
            {program.source.name: limits["source"]} if "source" in limits else {},
        )
    return manifest.Manifest(
        inputs=[
            manifest.InputEntry(
                spec.name,
                spec.dtype,
                [d.name if isinstance(d, Axis) else d for d in spec.shape],
                spec.fill,
                limits.get(spec.name),
            )
            for spec in inputs
        ],
        axes={
            name: manifest.AxisEntry(axis.low, axis.high, axis.typical, axis.step)
            for name, axis in axes_of(inputs).items()
        },
        outputs=program.output_names,
        decoder=None,
        stages=[],
        phases={},
        files={},
        refuses=refused_values(program),
    )


def describe(
    model: Model,
    program: Program,
    decision: Decision,
    target: Target,
    stages: Sequence[Emitted],
    folder: Path,
) -> manifest.Manifest:
    """Enough to run the stages. The list of files is added when the bundle is finished."""
    workload, plan = target.workload, decision.plan
    decoder = _write_decoder(model.decoder, program.max_context, workload, folder) if model.decoder else None
    phases = deployment.phases_of(plan)
    # A long prompt's pieces are whole chunks, so that only the last is padded.
    chunk = math.lcm(*(d.chunk for d in (s.device_in(target) for s in decision.stages) if d.static_shapes))
    if decoder:
        decoder = dataclasses.replace(decoder, prefill_chunk=max(1, PREFILL_CHUNK // chunk) * chunk)
    decoding = {deployment.stage_name(s) for each in decision.plans for s in each.phases.get("decode", ())}
    if decoder and any(not each.suits_drafts and each.stage.name in decoding for each in stages):
        decoder = dataclasses.replace(decoder, speculation=False)
    contents = dataclasses.replace(
        interface(program),
        decoder=decoder,
        stages=[emitted.stage for emitted in stages],
        phases=phases,
        overlap=plan.overlap,
        groups=plan.groups,
    )
    if model.encoder:
        return seq2seq.described(model, contents, folder)
    contents = texts.described(model, images.described(model, contents, folder), folder)
    return deployment.described(contents, decision, target)


def add_runner(
    contents: manifest.Manifest, stages: Sequence[Emitted], record: Mapping[str, Any], folder: Path
) -> None:
    """Adds all that runs, as it will ship. Until `finish`, the manifest lists no files."""
    data = _manifest(contents, record)
    needs = _needs(contents, stages)
    requirements = needs[None]
    requirements.update(_SERVING)
    if contents.text or (contents.decoder and contents.decoder.tokenizer):
        # The release that wrote the file: its API changes between minor ones.
        requirements.add(f"tokenizers~={importlib.metadata.version('tokenizers')}")
    if contents.decoder and contents.decoder.chat_template:
        requirements.add("jinja2>=3.1.6")
    if contents.images:
        requirements.add(images.REQUIREMENT)
    if contents.encoder and contents.encoder.audio:
        requirements.update(seq2seq.AUDIO_REQUIREMENTS)
    if contents.decoder and contents.decoder.draft:  # it may use another engine
        requirements.update(installed.requirements_in(folder / contents.decoder.draft / "requirements.txt"))
    lists = {host: installable(own) for host, own in needs.items()}
    if len(lists) > 1:
        deployment.write_parts(contents, lists, folder)
    # The whole bundle can act as any host, unless their builds of ONNX Runtime exclude each other.
    every = set[str]().union(*needs.values())
    whole = installable(every) if len(_runtime_builds(every)) < 2 else lists[None]
    extra = {"requirements": whole, "runtime_name": copy_runtime(folder)}
    for name in ("run.py", "requirements.txt"):
        (folder / name).write_text(templates.render(name, **data, **extra), encoding="utf-8")
    mode = (folder / "run.py").stat().st_mode
    (folder / "run.py").chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
    _write_manifest(_manifest(contents, {}), folder)


def finish(
    contents: manifest.Manifest,
    record: Mapping[str, Any],
    folder: Path,
    listed: Callable[[Path], manifest.File],
) -> dict[str, str]:
    """Adds `record` for readers, and lists the files in the manifest. Returns each listed file's SHA-256."""
    data = _manifest(contents, record)
    (folder / "README.md").write_text(templates.render("README.md", **data), encoding="utf-8")
    (folder / "report.html").write_text(report.as_page(data), encoding="utf-8")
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


def _runtime_builds(requirements: Iterable[str]) -> list[str]:
    return sorted(line for line in requirements if line.startswith("onnxruntime-"))


def installable(requirements: Collection[str]) -> list[str]:
    """Builds of ONNX Runtime overwrite one another, and each includes the CPU's provider."""
    builds = _runtime_builds(requirements)
    if builds[1:]:
        raise QplanError(
            f"the plan needs both {builds[0]} and {builds[1]}, which overwrite each other;"
            " give one of those devices another back end"
        )
    return sorted(line for line in requirements if not (builds and line.startswith("onnxruntime~")))


def _write_decoder(
    decoder: Decoder, max_context: int, workload: Workload, folder: Path
) -> manifest.DecoderEntry:
    def save(name: str, text: str | None) -> str | None:
        if text is None:
            return None
        (folder / name).write_text(text, encoding="utf-8")
        return name

    return manifest.DecoderEntry(
        vocabulary=decoder.vocabulary,
        max_context=max_context,
        prefill_chunk=PREFILL_CHUNK,
        prompt_tokens=workload.prompt_tokens,
        new_tokens=workload.new_tokens,
        eos_ids=decoder.eos_ids,
        tokenizer=save("tokenizer.json", decoder.tokenizer_json),
        chat_template=save("chat_template.jinja", decoder.chat_template),
        special_tokens=decoder.special_tokens,
        generation=decoder.generation,
    )


def copy_runtime(folder: Path) -> str:
    """Returns a module name that no other version of the runtime has."""
    source, digest = Path(runtime.__file__).parent, hashlib.sha256()
    for path in sorted(source.rglob("*.py")):
        copy = folder / "runtime" / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content := path.read_bytes())
        digest.update(content)
    return f"qplan_runtime_{digest.hexdigest()[:12]}"
