"""Tells from a `quantization_config` alone how each matrix will be stored, since a plan reads no weights."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from qplan.data.file_format import FileFormat
from qplan.data.formats import GROUP
from qplan.passes.load.quantised_folder.grid import FP4_RANGE, format_for
from qplan.passes.load.quantised_folder.methods import Settings, weight_groups


def formats(module: Any, settings: Settings) -> Iterator[tuple[nn.Module, str, FileFormat]]:
    """Each quantised matrix's module, its name there, and its format."""
    from transformers.pytorch_utils import Conv1D

    spared = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignore") or ())]
    # compressed-tensors alone names the head where it leaves it out.
    with_head = settings.get("lm_head") or weight_groups(settings)
    head = module.get_output_embeddings()
    for path, owner in module.named_modules():
        if _matches(path, spared) or (owner is head and (not with_head or module.config.tie_word_embeddings)):
            continue
        for name, weight in list(owner.named_parameters(recurse=False)):
            is_linear = isinstance(owner, nn.Linear | Conv1D) and name == "weight"
            is_experts = weight.ndim == 3 and "experts" in path
            if (is_linear or is_experts) and (form := _format(settings, path, weight.shape[-1], is_experts)):
                yield owner, name, form


def _format(settings: Settings, path: str, columns: int, is_experts: bool) -> FileFormat | None:
    method, group = settings["quant_method"], settings.get("group_size", 128)
    if method == "gptq":
        in_order = not settings.get("desc_act") or settings.get("static_groups") or group < 0
        return _integers("GPTQ", settings["bits"], group, columns, settings.get("sym", True), in_order)
    if method == "awq":
        return _integers("AWQ", 4, group, columns, not settings.get("zero_point", True), True)
    if method == "mxfp4":
        return format_for("MXFP4", 4, GROUP, FP4_RANGE) if is_experts else None
    if method != "compressed-tensors":
        return format_for("FP8", 8, columns, None)
    groups = weight_groups(settings)
    named = (each for each in groups if _matches(path, each["targets"]))
    if not (found := next(named, None) or next((x for x in groups if "Linear" in x["targets"]), None)):
        return None
    own = found["weights"]
    bits, group = own["num_bits"], own.get("group_size") or -1
    if own.get("type") != "float":
        in_order = own.get("actorder") not in (True, "group", "dynamic")
        return _integers(method, bits, group, columns, own.get("symmetric", True), in_order)
    if bits == 8:
        return format_for("FP8", 8, columns, None)
    return format_for("MXFP4", 4, group, FP4_RANGE) if group == GROUP else format_for("NVFP4", 4, group, None)


def _integers(name: str, bits: int, group: int, columns: int, symmetric: bool, in_order: bool) -> FileFormat:
    """`in_order`: each group is a run of neighbouring columns. A negative `group` is a whole row."""
    span = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if symmetric else (1 - 2**bits, 2**bits - 1)
    aligned = in_order and (group < 0 or group % GROUP == 0)
    return format_for(f"{name} {bits}-bit", bits, columns if group < 0 else group, span if aligned else None)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern is a regular expression after `re:`, and otherwise a part of a path, with `*` for any."""
    return any(
        re.match(each[3:], path)
        if each.startswith("re:")
        else re.search(rf"(^|\.){re.escape(each).replace(re.escape('*'), '.*')}(\.|$)", path)
        for each in patterns
    )
