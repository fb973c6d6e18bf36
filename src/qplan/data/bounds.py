"""Ranges for the figures of a saved summary, which anyone may have edited.

They are annotations that pydantic checks when a summary is read. Writing one does not import pydantic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

# Wide enough for any hardware, and narrow enough that no ratio of two figures overflows.
_LEAST, _MOST = 1e-30, 1e30


@dataclass(frozen=True)
class AtLeast:
    low: float

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> Any:
        from pydantic_core import core_schema

        number = core_schema.float_schema(ge=self.low, le=_MOST, allow_inf_nan=False)
        return core_schema.no_info_wrap_validator_function(_as_written, number)


def _as_written(value: object, check: Callable[[object], float]) -> float:
    """A whole number stays one, so that a summary which is read and written again is the same JSON."""
    number = check(value)
    return value if type(value) is int else number * (abs(number) >= _LEAST)


class LayerRange:
    """A `range` of layers, which JSON holds as `[start, stop]`."""

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> Any:
        from pydantic_core import core_schema

        ends = core_schema.tuple_schema([core_schema.int_schema(ge=0, le=2**31)] * 2)
        return core_schema.no_info_after_validator_function(lambda pair: range(*pair), ends)


Amount = Annotated[float, AtLeast(0)]
Positive = Annotated[float, AtLeast(_LEAST)]
Signed = Annotated[float, AtLeast(-_MOST)]
Count = Annotated[int, AtLeast(0)]
