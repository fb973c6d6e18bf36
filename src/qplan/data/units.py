"""Quantities as text, to three figures, in units that a target file accepts.

`up=True` never rounds down: a suggested limit or memory size must still do when it is typed back.
"""

from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Decimal

_BYTES = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}


def format_bytes(count: float, *, up: bool = False) -> str:
    return _scaled(count, _BYTES, up)


def format_seconds(seconds: float, *, up: bool = False) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6}, up)


def format_joules(joules: float, *, up: bool = False) -> str:
    return _scaled(joules, {"kJ": 1e3, "J": 1, "mJ": 1e-3}, up)


def format_watts(watts: float, *, up: bool = False) -> str:
    return _scaled(watts, {"W": 1, "mW": 1e-3}, up)


def _scaled(value: float, units: Mapping[str, float], up: bool) -> str:
    """`value` in the first of the descending `units` that it reaches."""
    unit = next((unit for unit, size in units.items() if abs(value) >= size), list(units)[-1])
    number = Decimal(repr(float(value) / units[unit]))
    last_digit = Decimal(1).scaleb(min(0, number.adjusted() - 2))
    rounded = (number / last_digit).to_integral_value(ROUND_CEILING if up else ROUND_HALF_EVEN) * last_digit
    return f"{rounded.normalize():f} {unit}"
