"""The catalogue's file. It adds each figure's origin; the values pass through a target's own schema."""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from qplan.data.backend import Kind
from qplan.data.formats import Precision
from qplan.data.target import Backend


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Citation(_Record):
    title: str
    url: str


class SourcedFigure(_Record):
    value: str  # as a target would state it
    source: str | None = None  # the citation that states it
    estimate: str | None = None  # else its derivation, which cites as [name]

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.source) == bool(self.estimate):
            raise ValueError("give a figure either its source, or its derivation as an estimate")
        return self

    @property
    def cited(self) -> list[str]:
        return [self.source] if self.source else re.findall(r"\[([\w-]+)\]", self.estimate or "")


class Part(_Record):
    kind: Kind
    cores: int | None = None
    runs_on: dict[Backend, str] = {}  # the default engine first; a CPU needs none
    static_shapes: bool = False
    lacks: tuple[str, ...] = ()
    plan_only: str | None = None
    peak_flops: dict[Precision, SourcedFigure | Precision]
    figures: dict[
        Literal["memory", "reserved_memory", "bandwidth", "tdp", "idle_power", "max_temperature"],
        SourcedFigure,
    ] = {}


class Chip(_Record):
    title: str
    system: str | None = None  # that a bundle needs on it
    arch: str | None = None
    # Its parts share these. A card of its own has none.
    figures: dict[
        Literal["memory", "reserved_memory", "bandwidth", "power", "idle_power", "max_temperature"],
        SourcedFigure,
    ] = {}
    parts: dict[str, Part]


class Catalogue(BaseModel):  # other keys hold anchors
    version: Annotated[int, Field(ge=1, le=1)]
    sources: dict[str, Citation]
    chips: dict[str, Chip]
