"""Compiles qplan's contestants."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import Model
from options import Options
from race import EngineVariant
from shell import run

BACKENDS = {"auto": "auto", "ort": "onnx", "ov": "openvino", "tvm": "tvm"}
QPLAN = (sys.executable, "-m", "qplan")
_ITEM_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
_compiled: set[Path] = set()  # in this run


@dataclass(frozen=True)
class Bundle:
    name: str
    path: Path

    @property
    def manifest(self) -> dict[str, Any]:
        return json.loads((self.path / "manifest.json").read_text())

    def stages(self, phase: str) -> list[dict[str, Any]]:
        manifest = self.manifest
        return [stage for stage in manifest["stages"] if stage["name"] in manifest["phases"][phase]]

    @property
    def engines(self) -> str:
        """Such as "prefill on onnx, decode on tvm"."""
        return ", ".join(
            f"{phase} on {'+'.join(stage['backend'] for stage in self.stages(phase))}"
            for phase in self.manifest["phases"]
        )

    def weight_bytes(self, phase: str | None = None) -> int:
        """Of the stages' files: all of them, or those of one phase's back ends."""
        homes = tuple(f"{Path(s['file']).parent}/" for s in self.stages(phase)) if phase else "stages/"
        return sum(file["bytes"] for name, file in self.manifest["files"].items() if name.startswith(homes))

    def cache_bytes(self, tokens: int) -> int:
        caches = [cache for stage in self.stages("decode") for cache in stage["caches"] if "window" in cache]
        items = sum(c["kv_heads"] * c["head_size"] * min(tokens, c["window"] or tokens) for c in caches)
        return 2 * items * _ITEM_BYTES[self.manifest["workload"]["cache"]]

    def contestant(self, slots: int = 1) -> EngineVariant:
        settings = {"path": self.path, "slots": slots}
        return EngineVariant(self.name, [sys.executable], "bundle.Bundle", settings, self.weight_bytes())


def compiled(options: Options, model: Model, name: str, *arguments: object) -> Path:
    path = model.folder / f"qplan-{name}"
    if not options.reuse and path not in _compiled:
        shutil.rmtree(path, ignore_errors=True)
    _compiled.add(path)
    # A new bundle must not follow the engines' timings of an old one, nor leave a file where the user is.
    arguments += ("--lock", model.folder / f"{name}.lock", "--remeasure", "--no-build-cache")
    return model.made(path.name, lambda draft: run(*QPLAN, "compile", model.source, *arguments, "-o", draft))


def target(model: Model, backend: str, max_context: int | None = None) -> list[object]:
    """The arguments for this machine through one back end. With nothing to say, it is the default target."""
    if backend == "auto" and not max_context:
        return []
    data = {"devices": {"cpu": {"backend": BACKENDS[backend]}}, "workload": {"max_context": max_context}}
    path = model.folder / "targets" / f"{backend}-{max_context or 'default'}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return ["--target", path]


def decoders(
    options: Options, model: Model, precision: str, max_context: int | None = None, draft: Model | None = None
) -> list[Bundle]:
    """One for each back end that was asked for."""
    found = []
    for backend in options.backends:
        arguments = [*target(model, backend, max_context), "--weights", precision]
        arguments += ["--cache", options.cache] if options.cache else []
        arguments += ["--draft", draft.source] if draft else []
        parts = (backend, precision, options.cache, max_context, draft and draft.label)
        path = compiled(options, model, "-".join(str(part) for part in parts if part), *arguments)
        found.append(Bundle(f"qplan {backend}", path))
    return found
