"""`qplan.plan` and `qplan.compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from qplan.api.examples import Inputs, as_texts
from qplan.api.options import CompileOptions, File, PlanOptions, check, path_or_none, target_with
from qplan.api.results import CompileResult, PlanResult
from qplan.data.inputs import parse_inputs
from qplan.data.plan import Search
from qplan.data.request import Options, Source

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module


def plan(
    model: File | Module | ExportedProgram, inputs: Inputs | None = None, **options: Unpack[PlanOptions]
) -> PlanResult:
    """Decides as `compile` would, and emits nothing. A Hugging Face model needs only its config."""
    check(options, PlanOptions, "plan")
    from qplan import compiler

    return PlanResult(compiler.plan_model(**_arguments(model, inputs, options, builds=False)).summary)


def compile(
    model: File | Module | ExportedProgram, inputs: Inputs | None = None, **options: Unpack[CompileOptions]
) -> CompileResult:
    """Plans a model, emits its stages, verifies them against PyTorch, and writes the bundle to `output`.

    `model` is what `qplan compile` takes, or a module or exported program, which is left unchanged.
    `inputs` are example tensors, in forward's order or by name, or texts like "x=float32[batch:1..8,16]".
    `options` are the command's flags: see `CompileOptions`.

    Raises `NoPlanError` if a limit is missed, `MismatchError` if verification fails, and their base class
    `QplanError` for bad input. `output` changes only if nothing is raised.
    """
    check(options, CompileOptions, "compile")
    arguments, output = _arguments(model, inputs, options), Path(options.get("output", "build"))
    from qplan import compiler

    return CompileResult(compiler.compile_model(**arguments, output=output), output.absolute())


def _arguments(
    model: object, inputs: Inputs | None, given: Mapping[str, Any], builds: bool = True
) -> dict[str, Any]:
    """Those that planning and compiling share."""
    get, trust = given.get, given.get("trust", False)
    options = Options(
        samples=path_or_none(get("samples")),
        preprocess=get("preprocess"),
        labels=path_or_none(get("labels")),
        draft=None if get("draft") is None else Source(os.fspath(given["draft"]), trust=trust),
        lock=path_or_none(get("lock", "qplan.lock")),
        remeasure=get("remeasure", False),
        build_cache=get("build_cache", True),
        dump_dir=path_or_none(get("dump_dir")),
        progress=get("progress") or (lambda _: None),
    )
    precisions = {"weights": get("weights"), "cache": get("cache"), "activations": get("activations")}
    target = target_with(path_or_none(get("target")), get("objective"), get("max_kl"), options, **precisions)
    if (condition := get("condition")) is not None:
        from qplan.target.conditions import with_condition

        target = with_condition(target, condition, may_read=not builds)
    if isinstance(model, str | os.PathLike):
        name, module, texts = os.fspath(model), None, as_texts(inputs, tuple)
    else:
        from qplan.passes.load import live

        name, module, texts = live.name_of(model), model, as_texts(inputs, lambda: live.parameters(model))
    place = "--input" if texts else target.place("workload.inputs")
    specs = parse_inputs(texts or target.workload.inputs, place)
    return {
        "source": Source(name, specs, get("model_class"), trust, task=get("task"), module=module),
        "target": target,
        "search": Search(get("split"), get("prefill"), get("decode"), get("search", "pgsam"), get("seed", 0)),
        "options": options,
    }
