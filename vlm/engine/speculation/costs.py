"""What one more row adds to a decode step's time.

That is next to nothing while a step waits for memory, and a full share once it waits for arithmetic. Where one turns
into the other depends on the device, the model and the contexts, so it is measured.
"""

import math

_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.3  # more is likely to be another program's doing
_RETRY_STEPS, _RETRY_RATE = 256, 0.1
# The first draft's cost shows only beside a step with none. After this many steps with drafts, one that stands to gain
# less than a doubling goes without.
_PLAIN_STEPS = 12


class RowCosts:
    """Learns from adjacent steps that differ only in their drafts, so that slow changes of speed cancel out."""

    def __init__(self, max_rows: int) -> None:
        # By `rows`: the logarithm of a step's time with one row more, over its time with `rows`.
        self._prior = [0.5 / (rows + 5) for rows in range(max_rows)]
        self._costs = list(self._prior)
        self._last: tuple[int, int, float] | None = None
        self._warm: set[int] = set()
        self._steps = self._since_plain = 0

    def worthwhile(self, sequences: int, chances: list[float]) -> int:
        """How many of some drafts, likeliest first, give a step the most tokens for its time."""
        tokens, cost, best, best_gain = float(sequences), 0.0, 0, 0.0
        for count, (chance, row_cost) in enumerate(zip(chances, self._costs[sequences:], strict=False), start=1):
            tokens, cost = tokens + chance, cost + row_cost
            if (gain := math.log(tokens / sequences) - cost) > best_gain:
                best, best_gain = count, gain
        return 0 if self._since_plain >= _PLAIN_STEPS and best_gain < math.log(2) else best

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        """Learn from a decode step."""
        last, self._last = self._last, (sequences, rows, seconds)
        if rows not in self._warm:  # its first run also captures it
            self._warm.add(rows)
            self._last = None
        elif last and last[0] == sequences and last[1] != rows:
            (fewer, before), (more, after) = sorted([last[1:], (rows, seconds)])
            error = math.log(after / before) - sum(self._costs[fewer:more])
            change = _LEARNING_RATE * max(-_LARGEST_ERROR, min(_LARGEST_ERROR, error)) / (more - fewer)
            self._costs[fewer:more] = [max(0, cost + change) for cost in self._costs[fewer:more]]
        self._since_plain = self._since_plain + 1 if rows > sequences else 0
        self._steps += 1
        if self._steps % _RETRY_STEPS == 0:  # a row that seems too dear is never run, and so never measured again
            pairs = zip(self._costs, self._prior, strict=True)
            self._costs = [min(cost, cost + _RETRY_RATE * (prior - cost)) for cost, prior in pairs]

    def skip(self) -> None:
        """Another kind of step has run, so the next decode step is not like the last."""
        self._last = None
