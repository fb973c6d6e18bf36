"""Stop strings, found in a sequence's text as it is streamed."""

from collections.abc import Sequence

from ..errors import BundleError


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever could still begin one.

    A stop is looked for twice: with special tokens spelt out, as transformers does, and in the text without
    them, which must never contain one.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        if not all(stops):
            raise BundleError("a stop string is empty, and would end every answer at once; remove it")
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self._held: list[tuple[str, bool]] = []  # each character, and whether it is part of the text
        self.found = False

    def push(self, piece: str, last: bool, special: str = "") -> str:
        """`special` is the spelling of a special token that follows `piece`."""
        if not self._stops:
            return piece
        held = self._held + [(each, True) for each in piece] + [(each, False) for each in special]
        matches, open_ends = [], [len(held)]
        for places in {tuple(range(len(held))), tuple(i for i, (_, shown) in enumerate(held) if shown)}:
            text = "".join(held[place][0] for place in places)
            matches += [places[text.index(stop)] for stop in self._stops if stop in text]
            starts = () if last else range(max(0, len(text) - self._longest), len(text))
            open_ends += [places[i] for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)]
        self.found, end = bool(matches), min(matches or open_ends)
        self._held = held[end:]
        return "".join(each for each, shown in held[:end] if shown)
