"""A caller's keywords as the compiler's arguments."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qplan.api.examples import Inputs, as_arrays, as_texts
from qplan.api.options import path_or_none
from qplan.data.formats import FORMATS, FormatName
from qplan.data.inputs import parse_inputs
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.target import OBJECTIVES, Target, Workload
from qplan.errors import QplanError


def arguments(
    model: object, inputs: Inputs | None, given: Mapping[str, Any], builds: bool = True
) -> dict[str, Any]:
    """Those that planning and compiling share."""
    get, trust = given.get, given.get("trust", False)
    adapter, text_only = (
        None if get("adapter") is None else os.fspath(given["adapter"]),
        get("text_only", False),
    )
    draft = None if get("draft") is None else os.fspath(given["draft"])
    mtp = draft == "mtp" and not Path(draft).exists()
    options = Options(
        samples=path_or_none(get("samples")),
        preprocess=get("preprocess"),
        labels=path_or_none(get("labels")),
        draft=None if draft is None or mtp else Source(draft, trust=trust, text_only=text_only),
        mtp=mtp,
        lock=path_or_none(get("lock", "qplan.lock")),
        remeasure=get("remeasure", False),
        build_cache=get("build_cache", True),
        dump_dir=path_or_none(get("dump_dir")),
        progress=get("progress") or (lambda _: None),
    )
    precisions = {key: get(key) for key in ("weights", "bits", "cache", "activations")}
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
    if texts and builds:
        options = dataclasses.replace(options, examples=as_arrays(inputs, [spec.name for spec in specs]))
    return {
        "source": Source(name, specs, get("model_class"), trust, get("task"), module, adapter, text_only),
        "target": target,
        "search": Search(get("split"), get("prefill"), get("decode"), get("search", "pgsam"), get("seed", 0)),
        "options": options,
    }


def target_with(
    file: Path | None,
    objective: str | None,
    max_kl: float | None,
    options: Options = Options(),
    **workload: Any,
) -> Target:
    """The file's target, with the options that replace its keys."""
    from qplan.build.autotune import lock
    from qplan.target import load_target

    # What it needs of this machine's figures comes from the lock file, if they are there.
    target = load_target(file, lambda: lock.this_machine(options.lock, options.remeasure))
    given = {key: setting for key, setting in workload.items() if setting is not None}
    target = dataclasses.replace(
        target,
        workload=_replaced(target.workload, **given),
        places={**target.places, **{f"workload.{key}": f"--{key}" for key in given}},
    )
    if max_kl is not None:
        limits = dataclasses.replace(target.limits, kl=max_kl)
        target = dataclasses.replace(target, limits=limits, places={**target.places, "limits.kl": "--max-kl"})
    return dataclasses.replace(target, objective=OBJECTIVES[objective]) if objective else target


def _replaced(
    workload: Workload, weights: FormatName | None = None, bits: object = None, **rest: Any
) -> Workload:
    """Either of `weights` and `bits` replaces both of the target's."""
    from qplan.target.values import mean_bits

    workload = dataclasses.replace(workload, **rest)
    if bits is None:
        return workload.with_weights(weights) if weights else workload
    if weights and not FORMATS[weights].integer:
        raise QplanError(f"--bits: it makes the weights integers, not {weights}; drop it, or --weights")
    try:
        return workload.with_bits(mean_bits(bits))
    except ValueError as error:
        raise QplanError(f"--bits: {error}") from None
