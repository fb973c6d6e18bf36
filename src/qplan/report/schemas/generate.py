"""Describes a reader's annotated types in JSON Schema."""

import dataclasses
import json
import re
import types
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from qplan.data.saved import summary_adapter
from qplan.data.target import OBJECTIVES, Objective
from qplan.runtime.format import manifest
from qplan.target import schema as target
from qplan.target import values
from qplan.target.quantities import Dimension

Schema = dict[str, Any]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_PLAIN = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum"}
_LENGTHS = {"array": "Items", "object": "Properties"}
_NUMBER = r"[+-]?(\d+(_\d{3})*(\.\d*)?|\.\d+)([eE][+-]?\d+)?"


def as_text(name: str) -> str:
    return json.dumps({"target": _target, "manifest": _manifest}[name](), indent=1) + "\n"


def _target() -> Schema:
    walk = _Walk()
    return {
        "$schema": _DIALECT,
        "title": "qplan target",
        "description": "Each key on its own, in its usual spelling. qplan checks them together too.",
        **walk.section(target.TargetSpec),
        "$defs": walk.shared,
    }


def _manifest() -> Schema:
    explained, walk = summary_adapter().json_schema(), _Walk()
    shared = explained.pop("$defs")
    named = {"format": {"const": manifest.FORMAT}, "version": {"enum": [*manifest.READS]}}
    runner = walk.of(manifest.Manifest)
    return {
        "$schema": _DIALECT,
        "title": "qplan bundle manifest",
        "description": "A later release may add keys within one version.",
        "type": "object",
        "properties": named,
        "required": [*named],
        "allOf": [
            {
                "title": "What the runner reads",
                "description": "Of this version. The runner migrates an earlier one as it reads it.",
                "if": {"properties": {"version": {"const": manifest.VERSION}}},
                "then": {**runner, "required": [*runner["required"], "task"]},
            },
            {
                **explained,
                "title": "The plan and its evidence",
                "description": "As `qplan explain` reads it.",
            },
        ],
        "$defs": shared | walk.shared,
    }


class _Walk:
    """pydantic's own generator describes values after parsing: 8e9, where people write 8 GB/s."""

    def __init__(self) -> None:
        self.shared: dict[str, Schema] = {}

    def of(self, kind: Any) -> Schema:
        origin, parts = get_origin(kind), get_args(kind)
        if kind is Any:
            return {}
        if origin is Annotated:
            return self._annotated(kind, parts[0], parts[1:])
        if origin is Literal:
            return {"enum": [*parts]}
        if origin in (Union, types.UnionType):
            told_apart = {"required": ["kind"]} if all(map(dataclasses.is_dataclass, parts)) else {}
            return {"anyOf": [self.of(part) for part in parts], **told_apart}
        if origin in (list, tuple, Sequence):
            return {"type": "array", "items": self.of(parts[0])}
        if origin in (dict, Mapping):
            names = {"propertyNames": keys} if "enum" in (keys := self.of(parts[0])) else {}
            return {"type": "object", **names, "additionalProperties": self.of(parts[1])}
        if kind is Objective:
            return {"anyOf": [{"enum": [*OBJECTIVES]}, self.of(target.WeightsSpec)]}
        if dataclasses.is_dataclass(kind):
            return self._record(kind)
        if issubclass(kind, BaseModel):
            return self._share(kind.__name__.removesuffix("Spec"), self.section(kind))
        return {"type": _PLAIN[kind]}

    def section(self, kind: type[BaseModel]) -> Schema:
        hints = get_type_hints(kind, include_extras=True)
        required = [name for name, field in kind.model_fields.items() if field.is_required()]
        return {
            **({"type": "object", "required": required} if required else {"type": ["object", "null"]}),
            "properties": {name: self.of(_stated(hints[name])) for name in kind.model_fields},
            "patternProperties": {"^x[-_]": {}},
            "additionalProperties": False,
        }

    def _record(self, kind: Any) -> Schema:
        hints, fields = get_type_hints(kind, include_extras=True), dataclasses.fields(kind)
        return {
            "type": "object",
            "required": [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING],
            "properties": {field.name: self.of(hints[field.name]) for field in fields},
        }

    def _annotated(self, kind: Any, base: Any, marks: Sequence[Any]) -> Schema:
        schema = self.of(base)
        for mark in marks:
            if isinstance(mark, BeforeValidator) and isinstance(
                dimension := getattr(mark.func, "__self__", None), Dimension
            ):
                return self._quantity(dimension)
        for mark in marks:
            if isinstance(mark, range):
                schema |= {"minimum": mark[0], "maximum": mark[-1]}
            for limit in mark.metadata if isinstance(mark, FieldInfo) else ():
                names = dict(_BOUNDS)
                if unit := _LENGTHS.get(schema.get("type", "")):
                    names = {"min_length": f"min{unit}", "max_length": f"max{unit}"}
                schema |= {word: getattr(limit, key) for key, word in names.items() if hasattr(limit, key)}
        if get_args(values.Share)[1] in marks:
            return {**schema, "type": ["number", "string"], "maximum": 1, "pattern": r"^[0-9.]+\s*%$"}
        short_forms = (
            (values.PeakRates, [values.ComputeRate]),
            (values.Operators, [str]),
            (values.Inputs, [str, dict[str, str]]),
        )
        others = next((forms for whole, forms in short_forms if whole == kind), ())
        return {"anyOf": [schema, *map(self.of, others)]} if others else schema

    def _quantity(self, dimension: Dimension) -> Schema:
        # A JSON Schema's pattern has no flag for letter case.
        units = "|".join(
            re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", unit)
            for unit in dimension.units
        ).replace("\N{GREEK SMALL LETTER MU}", "[\N{GREEK SMALL LETTER MU}\N{MICRO SIGN}]")
        schema: Schema = {
            "description": f"A {dimension.noun}, such as 8 {dimension.usual[0]}",
            "type": ["string", "number"],
            "pattern": rf"^{_NUMBER}\s*({units})?$",
        }
        if dimension.bare_from:  # a smaller number needs a unit, unless it is 0
            below = {"exclusiveMaximum": dimension.bare_from} if dimension.bare_from < float("inf") else {}
            schema["not"] = {"type": "number", "exclusiveMinimum": 0, **below}
        name = f"{dimension.noun} in {dimension.usual[0]}"
        return self._share(
            re.sub(r"[^A-Za-z]+", "_", name), schema | ({} if dimension.signed else {"minimum": 0})
        )

    def _share(self, name: str, schema: Schema) -> Schema:
        self.shared[name] = schema
        return {"$ref": f"#/$defs/{name}"}


def _stated(kind: Any) -> Any:
    """Without None, which in a target only means that the key is left out."""
    parts = get_args(kind)
    return parts[0] if get_origin(kind) in (Union, types.UnionType) and parts[1:] == (type(None),) else kind
