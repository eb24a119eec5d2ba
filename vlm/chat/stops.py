"""Stop strings, matched on text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Sequence


class StopFilter:
    """Lets text through up to the first stop string, however the text is split."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in stops}
        self._include_stop = include_stop
        self._held = ""

    def feed(self, new: str, *, may_stop: bool, last: bool) -> str:
        """The text that can be shown now. An end that may grow into a stop string is held back, unless `last`."""
        text, seen = self._held + new, len(self._held)
        starts = {stop: text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops if may_stop}
        if matches := [(start + len(stop), start) for stop, start in starts.items() if start >= 0]:
            end, start = min(matches)
            self.matched = text[start:end]
            return text[: end if self._include_stop else start]
        decided = len(text) if last else self._decided_length(text)
        self._held = text[decided:]
        return text[:decided]

    def _decided_length(self, text: str) -> int:
        """Where a stop string may have begun. What is passed over is let through, so it is never searched again."""
        for start, character in enumerate(text):
            if character in self._initials:
                # In sorted order, the strings that continue a text come right after it.
                after = bisect_right(self._stops, end := text[start:])
                if after < len(self._stops) and self._stops[after].startswith(end):
                    return start
        return len(text)


def undecided_length(text: str, words: Sequence[str]) -> int:
    """The length of the longest end of the text that could still grow into one of the words."""
    longest = 0
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word) + 1))
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
