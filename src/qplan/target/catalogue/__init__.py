"""Presets for known hardware. Each figure has its source, or is an estimate with its derivation."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qplan.data.backend import Kind
from qplan.target.catalogue.schema import Catalogue, Chip, Part, SourcedFigure
from qplan.target.document import read_document
from qplan.target.schema import DeviceSpec
from qplan.target.values import suggest

COLUMNS = ("preset", "fp32", "fp16", "int8", "int4", "bandwidth", "memory", "tdp", "runs through")


@dataclass(frozen=True)
class Preset:
    """One part of a chip, as a device."""

    name: str
    family: str  # the chip's name in the catalogue
    chip: Chip
    part: Part

    @property
    def rates(self) -> dict[str, SourcedFigure]:
        given, rates = self.part.peak_flops, {}
        for precision, rate in given.items():
            if isinstance(rate, str):
                other = given[rate]
                assert isinstance(other, SourcedFigure)
                rate = SourcedFigure(value=other.value, estimate=f"such weights are multiplied as {rate}")
            rates[str(precision)] = rate
        return rates

    @property
    def figures(self) -> dict[str, SourcedFigure]:
        """By a device's keys. Where the part has none of its own, it can use all of the chip's."""
        figures = (*self.chip.figures.items(), *self.part.figures.items())
        return {"tdp" if key == "power" else key: figure for key, figure in figures}

    @property
    def spec(self) -> DeviceSpec:
        return DeviceSpec.model_validate(
            {key: figure.value for key, figure in self.figures.items()}
            | self.part.model_dump(include={"kind", "static_shapes", "lacks"})
            | {"arch": self.chip.arch, "peak_flops": {key: rate.value for key, rate in self.rates.items()}}
        )

    @property
    def row(self) -> tuple[str, ...]:
        """Under `COLUMNS`. An estimate begins with ≈."""
        figures = self.rates | self.figures
        cells = (
            f"{'≈ ' if figure.estimate else ''}{figure.value}" if (figure := figures.get(key)) else ""
            for key in COLUMNS[1:-1]
        )
        engines = "plan only" if self.part.plan_only else ", ".join(self.part.runs_on) or "any"
        return self.name, *cells, engines

    @property
    def origins(self) -> list[tuple[str, str, str]]:
        """Each figure's key and value, and where it comes from."""
        sources = catalogue().sources
        return [
            (
                key,
                figure.value,
                (f"estimate: {figure.estimate}" if figure.estimate else "source:")
                + "".join(f" <{sources[name].url}>" for name in figure.cited),
            )
            for key, figure in (self.rates | self.figures).items()
        ]


@functools.cache
def catalogue() -> Catalogue:
    data, _ = read_document(Path(__file__).with_name("presets.yaml"), named=(("sources",), ("chips",)))
    return Catalogue.model_validate(data)


@functools.cache
def presets() -> Mapping[str, Preset]:
    found = (
        Preset(f"{family}-{name}" if len(chip.parts) > 1 else family, family, chip, part)
        for family, chip in catalogue().chips.items()
        for name, part in chip.parts.items()
    )
    return {preset.name: preset for preset in found}


def named(name: str) -> list[Preset]:
    """The preset called `name`, or every part of that chip. Raises a `ValueError` that suggests a name."""
    wanted = _spelling(name)
    if found := [p for p in presets().values() if wanted in (_spelling(p.name), _spelling(p.family))]:
        return found
    families = catalogue().chips
    holding = [family for family in families if wanted and wanted in _spelling(family)]
    cure = f"did you mean {' or '.join(holding)}?" if holding else suggest(name, [*families, *presets()])
    raise ValueError(f"{name!r} is not in the catalogue; {cure}")


def choose(name: str, kind: Kind | None) -> Preset:
    """A chip's bare name means its part of that `kind`, or else its first."""
    parts = named(name)
    if kind is None or len(parts) == 1:
        return parts[0]
    if found := [preset for preset in parts if _spelling(preset.part.kind) == _spelling(kind)]:
        return found[0]
    raise ValueError(f"{parts[0].family} has no {kind}; use {' or '.join(part.name for part in parts)}")


def _spelling(name: str) -> str:
    """`Raspberry Pi 5 GPU` is `raspberry-pi-5-igpu`."""
    return re.sub(r"[\W_]", "", name.lower()).replace("igpu", "gpu")
