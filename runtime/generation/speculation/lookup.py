"""Prompt lookup: guesses that the text goes on as it did after the last place that ended the same way."""

from collections.abc import Sequence

from .pacing import Chance

# By the length of the match, the chance that its next token is right, until the sequence shows otherwise.
_PRIORS = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.75, *[0.85] * 8, 0.93)
_LONGEST = len(_PRIORS) - 1
_CODE_POINTS = 0x110000


class Lookup:
    """Every new token tests the guess for it, so acceptance is measured even while nothing is drafted."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self._text = "".join([chr(token % _CODE_POINTS) for token in tokens])  # for str.rfind's speed
        shared = {prior: Chance(prior) for prior in _PRIORS}
        self._chances = [shared[prior] for prior in _PRIORS]
        self._next = self._matched = 0  # where the match goes on, and its length
        self._search()

    def push(self, token: int) -> None:
        right = self._matched > 0 and self.tokens[self._next] == token
        if self._matched:
            self._chances[self._matched].note(right)
        self.tokens.append(token)
        self._text += chr(token % _CODE_POINTS)
        if right:
            self._next, self._matched = self._next + 1, min(self._matched + 1, _LONGEST)
        else:
            self._search()

    @property
    def chance(self) -> float:
        """That the next token is guessed right."""
        return self._chances[self._matched].value

    def chances(self, count: int) -> list[float]:
        """For each of the next tokens, given that those before it are right."""
        return [self._chances[min(self._matched + ahead, _LONGEST)].value for ahead in range(count)]

    def propose(self, count: int) -> list[int]:
        """A match near the end is a loop, and goes round again."""
        following = self.tokens[self._next : self._next + count] if self._matched else []
        return (following * count)[:count]

    def _search(self) -> None:
        """Finds the latest of the longest earlier copies of the text's end."""
        self._next = self._matched = 0
        end = len(self._text) - 1
        for length in range(1, min(_LONGEST, end) + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            end = self._next = start + length
            self._matched = length
