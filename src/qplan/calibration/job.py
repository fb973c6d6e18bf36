"""What one `qplan calibrate` is to measure."""

from collections.abc import Sequence
from dataclasses import dataclass

from qplan.data.formats import FormatName
from qplan.data.target import Device
from qplan.data.timed import FAMILY_OF

FAMILIES = tuple(dict.fromkeys(FAMILY_OF.values()))
ROUNDS = 5


@dataclass(frozen=True)
class CalibrationJob:
    devices: Sequence[Device]
    precisions: Sequence[FormatName]
    families: Sequence[str] = FAMILIES  # of models; with none, only links are measured
    rounds: int = ROUNDS
    under_load: bool = False
    meter: str = "auto"

    @property
    def settings(self) -> dict[str, object]:
        """As the kit's runtime takes them."""
        return {"rounds": self.rounds, "under_load": self.under_load, "meter": self.meter}
