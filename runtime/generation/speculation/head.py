"""A model's own multi-token prediction (MTP) head, which proposes the next tokens from its hidden states."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...executor.hidden_states import FIRST, RECENT, HiddenRows
from ...format.token_inputs import HIDDEN, FedToken
from .draft import DraftModel
from .pacing import DraftOffer


class _HiddenToken(FedToken):
    hidden: np.ndarray

    def values(self) -> Mapping[str, np.ndarray]:
        return {HIDDEN: self.hidden}


def with_hidden(token: int, hidden: np.ndarray) -> int:
    """A token for a head to read, with the hidden state that predicted it."""
    made = _HiddenToken(token)
    made.hidden = hidden
    return made


class MtpDraft(DraftModel):
    """Reads each token with the hidden state that predicted it, and each drafted token with its own.

    It counts the text by those states, of which there is one fewer than there are tokens.
    """

    def restart(self, to_come: int) -> None:
        super().restart(to_come)
        self._window = FIRST + RECENT  # one block reads these in about a pass of the model
        self._rows: HiddenRows | None = None

    def follow(self, rows: HiddenRows | None) -> None:
        self._rows = rows

    def offer(self, text: Sequence[int], most: int) -> DraftOffer:
        return super().offer(text, most if self._rows and self._rows.has(len(text) - 2) else 0)

    def note(self, drafted: int, accepted: int) -> None:
        """It reads the accepted tokens again, with the model's states in place of its own."""
        read = self._read
        super().note(drafted, accepted)
        self._read = read

    def _unread(self, text: Sequence[int], count: int) -> tuple[Sequence[int], int]:
        assert self._rows
        stop, read = len(text) - 1, max(self._read - 1, 0)
        wanted, position = [*range(read, stop)], read - self._skipped
        if not (self._rows.has(read) and self._executor.can_resume(0, position)):
            wanted, position = self._rows.held(stop), 0
            self._skipped = stop - len(wanted)
        rows = self._rows.take(wanted)
        return [with_hidden(text[at + 1], row) for at, row in zip(wanted, rows, strict=True)], position

    def _drafted(self, token: int, position: int) -> int:
        own = self._executor.hidden_rows(0)
        assert own
        return with_hidden(token, own.take([position - 1])[0])
