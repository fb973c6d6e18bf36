"""How much worse each figure may get, as people type it: `5%`, `2 ms`, `off`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from qplan.errors import QplanError
from qplan.target import quantities
from qplan.target.values import suggest

_NUMBER = r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?"
_OFF = "off"


def _number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text, re.IGNORECASE):
        raise ValueError(f"{text!r} is no number from 0 up; write it like 0.01")
    return float(text)


def _count(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}", text):
        raise ValueError("give the number of layers that may move, such as 0, or off")
    return int(text)


def _zero(cure: str) -> Callable[[str], float]:
    def read(text: str) -> float:
        if text != "0":
            raise ValueError(cure)
        return 0

    return read


def _with_unit(dimension: quantities.Dimension) -> Callable[[str], float]:
    def read(text: str) -> float:
        # A target reads `energy: 5` as joules. Here it is as likely to mean 5%.
        if re.fullmatch(_NUMBER, text) and float(text):
            raise ValueError(f"write {text}% or {text} {dimension.usual[0]}")
        return dimension.parse(text)

    return read


_SWITCH = _zero("give 0 to fail if it differs, or off")
# By name: how to read an absolute amount, and the default.
_KINDS: dict[str, tuple[Callable[[str], float], str]] = {
    "latency": (_with_unit(quantities.TIME), "5%"),
    "first_token": (_with_unit(quantities.TIME), _OFF),
    "per_token": (_with_unit(quantities.TIME), _OFF),
    "throughput": (_zero("give a share, such as 5%"), _OFF),
    "energy": (_with_unit(quantities.ENERGY), "5%"),
    "power": (_with_unit(quantities.POWER), _OFF),
    "memory": (_with_unit(quantities.SIZE), "5%"),
    "kl": (_number, "0.01"),
    "top1": (_zero("give percentage points, such as 1%"), "1%"),
    "error": (_number, "0.01"),
    "placement": (_count, _OFF),
    "workload": (_SWITCH, "0"),
    "basis": (_SWITCH, "0"),
}
_COSTS = ("latency", "energy", "memory")  # that a bare share sets
_FOLLOW_LATENCY = ("first_token", "per_token", "throughput")
_NO_SHARE = ("placement", "workload", "basis")


@dataclass(frozen=True)
class Threshold:
    text: str
    amount: float
    relative: bool  # `amount` is a share of the old figure
    stated: bool  # by name, so the figure must be there to judge

    def is_exceeded(self, old: float, worse_by: float) -> bool:
        allowed = self.amount * old if self.relative else self.amount
        # Another CPU's libm may round the same prediction differently.
        return worse_by > allowed and not math.isclose(worse_by, allowed, abs_tol=1e-9 * abs(old))


def split(texts: Iterable[str]) -> dict[str, str]:
    """`NAME=LIMIT` pairs, or a bare share, whose name is `all`."""
    given: dict[str, str] = {}
    for text in texts:
        name, equals, limit = text.partition("=")
        name, limit = (_plain(name), limit) if equals else ("all", text)
        if name in given:
            raise QplanError(f"--threshold {text[:80]!r}: {name[:40]!r} is given twice; keep one")
        given[name] = limit
    return given


def read(given: Mapping[str, str | float]) -> dict[str, Threshold]:
    """Those that are on, with the defaults filled in."""
    stated = {_plain(str(name)): str(limit).strip() for name, limit in given.items()}
    texts = {name: default for name, (_, default) in _KINDS.items()}
    if (share := stated.pop("all", None)) is not None:
        if share.lower() == _OFF:
            texts = dict.fromkeys(texts, _OFF)
        elif share.endswith("%") or share == "0":
            texts |= dict.fromkeys(_COSTS, share)
        else:
            raise QplanError(
                f"--threshold {share[:80]!r}: give a share such as 10%, or name a figure, as in latency=2ms"
            )
    for name in stated.keys() - _KINDS.keys():
        raise QplanError(f"--threshold {name[:80]!r}: there is no such figure; {suggest(name, _KINDS)}")
    latency = stated.get("latency", texts["latency"])
    if latency.endswith("%") or latency == "0":
        texts |= dict.fromkeys(_FOLLOW_LATENCY, latency)
    texts |= stated
    return {
        name: _threshold(name, text, name in stated) for name, text in texts.items() if text.lower() != _OFF
    }


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _threshold(name: str, text: str, stated: bool) -> Threshold:
    try:
        if text.endswith("%") and name not in _NO_SHARE:
            # Agreement is a share already, so its threshold is in points.
            return Threshold(text, _number(text[:-1].strip()) / 100, name != "top1", stated)
        return Threshold(text, _KINDS[name][0](text), False, stated)
    except ValueError as error:
        raise QplanError(f"--threshold {f'{name}={text}'[:80]!r}: {str(error)[:200]}") from None
