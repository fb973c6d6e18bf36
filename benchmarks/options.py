"""What one run of the benchmarks was asked for."""

from dataclasses import dataclass
from pathlib import Path

from models import Model


@dataclass(frozen=True)
class Options:
    work: Path
    models: tuple[Model, ...]
    precisions: tuple[str, ...]
    backends: tuple[str, ...]
    peers: tuple[str, ...]
    cache: str | None  # None: qplan's default
    rounds: int
    text: Path | None
    windows: int
    max_context: int | None
    reuse: bool

    def fewer_rounds(self, divisor: int) -> int:
        """For measures whose rounds are long, and so steadier."""
        return -(-self.rounds // divisor)
