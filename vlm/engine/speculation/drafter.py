"""Chooses each decode step's drafts, and counts what becomes of them."""

import itertools

from vlm.config import Speculation
from vlm.engine.scheduler.sequence import Sequence
from vlm.engine.scheduler.step import Step
from vlm.engine.speculation.costs import RowCosts
from vlm.engine.speculation.lookup import ContextLookup, Guess, PredictionLookup, as_text

_ALL_SEARCHED = 32  # up to this many sequences, each is searched in every step
_SEARCHED_IN_TURN = 8  # in a larger step, beside those whose last guess was at least this likely
_COPYING_CHANCE = 0.3


class Drafter:
    def __init__(self, settings: Speculation, max_rows: int) -> None:
        """`max_rows` bounds the tokens of a step that has drafts."""
        self._settings, self._max_rows = settings, max_rows
        self._costs = RowCosts(max_rows)
        self._turns = itertools.count()
        self._copying: set[int] = set()  # batch rows
        self.drafts = self.draft_tokens = 0
        self.accepted = [0] * settings.num_speculative_tokens  # by position in the draft

    def prepare(self, choices: list[Sequence]) -> None:
        """Give the choices of a new request their lookups."""
        request, settings = choices[0].request, self._settings
        prompt, prediction = as_text(request.prompt.token_ids), as_text(request.prediction)
        for sequence in choices:
            sequence.context = ContextLookup(prompt, range(settings.prompt_lookup_min, settings.prompt_lookup_max + 1))
            sequence.prediction = PredictionLookup(prediction) if prediction else None

    def propose(self, sequences: list[Sequence], tokens_left: int) -> dict[int, list[int]]:
        """Drafts for a step in which each of `sequences` has its last token, by index in that list."""
        room = min(tokens_left, self._max_rows - len(sequences))
        if room <= 0 or len(sequences) > (self._settings.disable_by_batch_size or self._max_rows):
            return {}
        limit = min(room, self._settings.num_speculative_tokens)
        if not (guesses := self._guesses(sequences, limit)):
            return {}
        # Chances fall along each guess, so the likeliest tokens of all are the beginnings of guesses.
        ranked = sorted(((chance, row) for row, guess in guesses.items() for chance in guess.chances), reverse=True)
        count = self._costs.worthwhile(len(sequences), [chance for chance, _ in ranked[:room]])
        drafts: dict[int, list[int]] = {}
        for _, row in ranked[:count]:
            draft = drafts.setdefault(row, [])
            draft.append(guesses[row].tokens[len(draft)])
        return drafts

    def _guesses(self, sequences: list[Sequence], limit: int) -> dict[int, Guess]:
        """A search costs more than all else that the driver does for a row, so in a large batch they take turns."""
        if len(sequences) <= _ALL_SEARCHED:
            return {row: guess for row, sequence in enumerate(sequences) if (guess := _guess(sequence, limit))}
        guesses, copying, turn = {}, self._copying, next(self._turns)
        stride = -(-len(sequences) // _SEARCHED_IN_TURN)
        for row, sequence in enumerate(sequences):
            if not (sequence.batch_row in copying or sequence.prediction or sequence.matcher):
                if (row + turn) % stride:
                    continue
                assert sequence.context
                sequence.context.catch_up(sequence.tokens, most_learned=1)
            if guess := _guess(sequence, limit):
                guesses[row] = guess
        self._copying = {
            sequences[row].batch_row for row, guess in guesses.items() if guess.chances[0] >= _COPYING_CHANCE
        }
        return guesses

    def record(self, step: Step, sampled: list[list[int]], seconds: float) -> None:
        """Learn from a step that has ended."""
        if step.sequences and step.plan.decodes and not step.plan.encodes:
            self._costs.record(len(step.sequences), len(step.plan.token_ids), seconds)
        else:
            self._costs.skip()
        for row, draft in step.plan.drafts.items():
            self.drafts += 1
            self.draft_tokens += len(draft)
            for position in range(len(sampled[row]) - 1):
                self.accepted[position] += 1


def _guess(sequence: Sequence, limit: int) -> Guess | None:
    """Up to `limit` tokens to follow the one that the sequence has just scheduled."""
    unseen = sequence.num_pending - 1  # 1 if that token is itself still on its way from the step before
    limit = min(limit + unseen, sequence.max_length - len(sequence.tokens) - 1)
    if limit <= unseen:
        return None
    assert sequence.context
    sequence.context.catch_up(sequence.tokens)
    lookup: ContextLookup | PredictionLookup = sequence.context
    if sequence.prediction and sequence.prediction.chance >= lookup.chance:
        lookup = sequence.prediction
    guess = lookup.guess(limit) if lookup.chance else None
    if sequence.matcher:
        guess = sequence.matcher.look_ahead(guess or Guess([], []), limit)
    if guess is None or len(guess.tokens) <= unseen:
        return None
    return Guess(guess.tokens[unseen:], guess.chances[unseen:])
