"""Reads a Hugging Face folder whose config says that it is quantised, as lazy weights."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qplan.errors import QplanError, first_line
from qplan.passes.load.formats import AGAIN
from qplan.passes.load.lazy_checkpoint import check_unchanged, lazy_state_dict, opened, stamp_of
from qplan.passes.load.packed import packed_weight, stand_in
from qplan.passes.load.pretrained import Report
from qplan.passes.load.quantised_folder import expected, methods
from qplan.passes.load.quantised_folder.grid import Grid

_ORIGINAL = "give the checkpoint that it was made from"


class _Layout(NamedTuple):
    ends: tuple[str, ...]  # of the names of a matrix's tensors. The first tells that there is such a matrix
    grid: Callable[[methods.Parts, methods.Settings], Grid]
    own_end: str = ""  # of the matrix's name in the model


class _Method(NamedTuple):
    layouts: tuple[_Layout, ...]
    variants: tuple[str, ...] = ()  # that are read, if it has any


_GROUPED = "_scale", "_zero_point", "_g_idx"
_SCALED = _Layout((*_GROUPED, ""), methods.scaled_bytes)
_FP8 = _Method((_Layout(("_scale_inv", ""), methods.scaled_bytes), _SCALED))
_METHODS = {  # by `quant_method`
    "gptq": _Method(
        (_Layout(("qweight", "qzeros", "scales", "g_idx"), methods.gptq, "weight"),), ("gptq", "gptq_v2")
    ),
    "awq": _Method((_Layout(("qweight", "qzeros", "scales"), methods.awq, "weight"),), ("gemm",)),
    "compressed-tensors": _Method(
        (_Layout(("_packed", "_shape", "_global_scale", *_GROUPED), methods.packed_tensors), _SCALED),
        (
            *(
                f"{x}-quantized"
                for x in ("pack", "int", "float", "naive", "mxfp8", "nvfp4-pack", "mxfp4-pack")
            ),
            "mixed-precision",
        ),
    ),
    "mxfp4": _Method((_Layout(("_blocks", "_scales"), methods.mxfp4),)),
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
}
# For rounding activations, or keys and values, which each engine does in its own way.
_OF_ACTIVATIONS = re.compile(
    r".*[._]((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|input_scale_ub)"
)


class QuantisedFolder:
    def __init__(self, settings: methods.Settings, place: str) -> None:
        self._settings, self._place, self._zero_biases = settings, place, set[str]()
        if (name := str(settings.get("quant_method"))) not in _METHODS:
            raise QplanError(
                f"{place}: its weights are quantised by {name[:100]}, and qplan reads {', '.join(_METHODS)};"
                f" {_ORIGINAL}"
            )
        self._method = _METHODS[name]
        if feature := self._unread_feature():
            raise QplanError(f"{place}: its {name} weights {feature}, which qplan does not read; {_ORIGINAL}")

    @classmethod
    def taken_from(cls, config: Any, place: str) -> Self | None:
        """Takes the settings out of the config, so that transformers builds plain layers."""
        found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
        return next((cls(settings, place) for settings in found if settings), None)

    @property
    def notes(self) -> tuple[str, ...]:
        settings, groups = self._settings, methods.weight_groups(self._settings)
        rounds = self._method is _FP8 or settings.get("kv_cache_scheme")
        if rounds or any(group.get("input_activations") for group in groups):
            return ("only its weights' quantisation is read, and not that of its activations or KV cache",)
        return ()

    def read(self, files: list[str]) -> dict[str, Tensor]:
        """The state dict of the model that it stands for."""
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise QplanError(f"{self._place}: quantised weights are read only from safetensors; {_ORIGINAL}")
        shelf, state = _Shelf(files), {}
        taken, fetch = set(filter(_OF_ACTIVATIONS.fullmatch, shelf.homes)), shelf.reader()
        for layout in self._method.layouts:
            for key in shelf.homes:
                if key.endswith(layout.ends[0]) and key not in taken:
                    stem = key.removesuffix(layout.ends[0])
                    names = {end: stem + end for end in layout.ends if stem + end in shelf.homes}
                    if "" in layout.ends and ("" not in names or fetch(stem).itemsize > 1):
                        continue  # a weight of the model's own, whose name happens to end so
                    state[stem + layout.own_end] = self._matrix(stem, layout, names, shelf, fetch)
                    taken |= {*names.values()}
        state |= lazy_state_dict(files, taken)
        if stray := [
            key for key, x in state.items() if x.itemsize == 1 and x.ndim == 2 and x.dtype != torch.bool
        ]:
            raise QplanError(f"{self._place}: {stray[0]} is quantised, and has no scales; {AGAIN}")
        self._zero_biases = {key for key, x in state.items() if key.endswith(".bias") and not x.any()}
        return state

    def without_idle(self, report: Report) -> Report:
        """Less the biases of zeros that some quantisers give to layers which have none."""
        return {**report, "unexpected_keys": set(report["unexpected_keys"]) - self._zero_biases}

    def mark(self, module: nn.Module, adapted: bool) -> None:
        """For a plan: gives each matrix of a module without weights the format that the config implies."""
        for owner, name, form in expected.formats(module, self._settings):
            weight = stand_in(tuple(getattr(owner, name).shape), form.inexact if adapted else form)
            setattr(owner, name, nn.Parameter(weight, False))

    def _matrix(
        self,
        stem: str,
        layout: _Layout,
        names: Mapping[str, str],
        shelf: "_Shelf",
        fetch: Callable[[str], Tensor],
    ) -> Tensor:
        def grid(fetch: Callable[[str], Tensor]) -> Grid:
            return layout.grid({end: fetch(name) for end, name in names.items()}, self._settings)

        try:
            (found := grid(fetch)).check()
            weight = packed_weight(found.shape, found.format, lambda: grid(shelf.reader()))
        except KeyError as error:
            raise QplanError(f"{self._place}: the checkpoint lacks {stem}{error.args[0]}; {AGAIN}") from error
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise QplanError(
                f"{self._place}: {stem.rstrip('.')} is not laid out as its quantization_config says"
                f" ({first_line(error)}); {AGAIN}, or {_ORIGINAL}"
            ) from error
        return weight.mT if layout.grid is methods.mxfp4 else weight  # the class has its experts transposed

    def _unread_feature(self) -> str | None:
        settings = self._settings
        groups = ({"quant_method": "", **group} for group in methods.weight_groups(settings))
        for variant in filter(None, map(methods.layout_of, (settings, *groups))):
            if self._method.variants and variant not in self._method.variants:
                return f"are in the format {variant[:100]!r}"
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "are sparse"
        if settings.get("transform_config") or settings.get("rotation"):
            return "are rotated"
        return None


class _Shelf:
    """The tensors of a checkpoint's files. A matrix's parts may lie in different ones."""

    def __init__(self, files: Iterable[str]) -> None:
        self._stamps = {path: stamp_of(path) for path in (Path(file).absolute() for file in files)}
        self.homes = {key: path for path in self._stamps for key in opened(path).keys()}  # noqa: SIM118

    def reader(self) -> Callable[[str], Tensor]:
        """Maps the files afresh, so that their pages leave this process with the tensors."""

        @functools.cache
        def file(path: Path) -> Any:
            check_unchanged(path, self._stamps[path])
            return opened(path)

        return lambda key: file(self.homes[key]).get_tensor(key)
