"""Reads `--split`, `--prefill` and `--decode`, as far as that needs neither the target nor the model."""

import re
from dataclasses import dataclass

from qplan.data.groups import devices_of, site_of
from qplan.errors import QplanError

# Devices or groups in order, each with its number of layers, or None where the search decides.
Pin = tuple[tuple[str, int | None], ...]

_PART = re.compile(r"\s*([^\s:+]+(?:\s*\+\s*[^\s:+]+)*)\s*(?::\s*([0-9]{1,9})\s*)?")


@dataclass(frozen=True)
class PinOption:
    """One of those options, as it was typed and as it reads."""

    option: str
    text: str
    pin: Pin

    @property
    def devices(self) -> list[str]:
        return [name for site, _ in self.pin for name in devices_of(site)]

    def refusal(self, problem: str) -> QplanError:
        return QplanError(f"{self.option} {self.text!r}: {problem}")


def parse_pin(text: str, option: str = "--split") -> PinOption:
    refusal, pin = PinOption(option, text, ()).refusal, []
    for part in text.split(","):
        if not (match := _PART.fullmatch(part)):
            raise refusal(
                f"{part.strip()!r} is not DEVICE or DEVICE:LAYERS; write a,b,c or a:4,b:9,c,"
                " or a+b for devices that share each layer"
            )
        name = site_of(each.strip() for each in devices_of(match[1]))
        layers = int(match[2]) if match[2] else None
        if layers == 0:
            raise refusal(f"{name} has no layers; give it at least one, or leave it out")
        pin.append((name, layers))
    return PinOption(option, text, tuple(pin))
