"""The unit of work of a decoder's pass."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chunk:
    """`count` new tokens of the sequence in `slot`, from `position` on. The last `keep` get logits."""

    slot: int
    position: int
    count: int
    keep: int = 1

    @property
    def end(self) -> int:
        return self.position + self.count
