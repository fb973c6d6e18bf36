"""Builds dataclasses from JSON, checking every value against its annotation. The runner has no pydantic."""

import dataclasses
import functools
import hashlib
import json
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_Reader = Callable[[Any, str], Any]  # takes a value and its place
_NOUNS: dict[Any, str] = {
    **{int: "a whole number", float: "a number", str: "text", bool: "true or false"},
    **{list: "a list", dict: "an object", type(None): "null"},
}
CHECKED = object()  # in place of a stored seal that a migration has checked. No JSON can hold it


def build(kind: Any, value: Any, place: str = "") -> Any:
    """Raises a `ValueError` that names the value's place. Keys that a dataclass lacks are for other readers.

    `Annotated[int, range(...)]` bounds a number. A field that the class computes must match the stored one.
    """
    return _reader(kind)(value, place)


def seal_of(parts: Sequence[object]) -> str:
    """A short hash of values that must not be edited.

    A record's field counts only where it differs from its default, so adding one changes no stored seal.
    """
    text = json.dumps(parts, sort_keys=True, default=stated_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stated_fields(record: Any) -> dict[str, object]:
    """Those that its maker gave, and that differ from their defaults."""
    given = ((field, getattr(record, field.name)) for field in dataclasses.fields(record) if field.init)
    return {field.name: item for field, item in given if not _is_default(field, item)}


def _is_default(field: dataclasses.Field[Any], item: object) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return (tuple(item) if isinstance(item, list) else item) == default  # JSON has no tuples


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Made once for each type, since reading annotations is slow."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value, _: value
    if origin is Literal:
        return _among(_reader(Any), parts, f"one of {parts}")
    if origin is Annotated:
        return _among(_reader(parts[0]), parts[1], f"from {parts[1][0]} to {parts[1][-1]}")
    if origin in (Union, types.UnionType) and all(map(dataclasses.is_dataclass, parts)):
        return _by_kind(parts)
    if origin in (Union, types.UnionType):
        readers, first = {part: _reader(part) for part in parts}, _reader(parts[0])
        return lambda value, place: readers.get(type(value), first)(value, place)
    if origin is Sequence:
        items, item = _reader(list), _reader(parts[0])
        return lambda value, place: [item(v, f"{place}[{i}]") for i, v in enumerate(items(value, place))]
    if origin is tuple:  # of any length
        listed = _reader(Sequence[parts[0]])  # type: ignore[valid-type]
        return lambda value, place: tuple(listed(value, place))
    if origin is Mapping:
        items, key, item = _reader(dict), _reader(str), _reader(parts[1])
        return lambda value, place: {
            key(k, place): item(v, f"{place}.{k}") for k, v in items(value, place).items()
        }
    return _record(kind) if dataclasses.is_dataclass(kind) else _plain(kind)


def _by_kind(records: Sequence[Any]) -> _Reader:
    """For one of several dataclasses, each of which has its own default for the field `kind`."""
    readers = {record.kind: _reader(record) for record in records}
    as_object, as_kind = _reader(dict), _among(_reader(str), readers, f"one of {(*readers,)}")

    def read(value: Any, place: str) -> Any:
        return readers[as_kind(as_object(value, place).get("kind"), f"{place}.kind")](value, place)

    return read


def _among(inner: _Reader, allowed: Container[Any], wanted: str) -> _Reader:
    def read(value: Any, place: str) -> Any:
        if inner(value, place) not in allowed:
            raise _wrong(place, value, wanted)
        return value

    return read


def _plain(kind: type) -> _Reader:
    def read(value: Any, place: str) -> Any:
        if type(value) is not kind and (kind, type(value)) not in ((float, int), (list, tuple)):
            raise _wrong(place, value, _NOUNS[kind])
        if kind is str and not value.isascii() and value != value.encode(errors="replace").decode():
            raise _wrong(place, value, "valid Unicode")
        return value

    return read


def _record(kind: Any) -> _Reader:
    hints, fields, as_object = (
        get_type_hints(kind, include_extras=True),
        dataclasses.fields(kind),
        _reader(dict),
    )
    readers = {field.name: _reader(hints[field.name]) for field in fields if field.init}
    required = [
        field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING
    ]
    computed = [field.name for field in fields if not field.init]

    def read(value: Any, place: str) -> Any:
        given, inside = as_object(value, place), f"{place}." if place else ""
        for name in required:
            if name not in given:
                raise ValueError(f"{inside}{name} is missing")
        record = kind(
            **{name: each(given[name], inside + name) for name, each in readers.items() if name in given}
        )
        for name in computed:
            if given[name] not in (CHECKED, found := getattr(record, name)):
                raise ValueError(
                    f"{place or 'the model'} is not as compiled: its {name} is {found},"
                    f" not {given[name]!a:.40}"
                )
        return record

    return read


def _wrong(place: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"{place} is {value!a:.40}, and must be {wanted}")
