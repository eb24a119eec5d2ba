"""Slow work cut into steps, so that requests can take turns on a few threads, and stop between any two steps."""

from collections.abc import Generator
from enum import Enum
from typing import TypeVar

T = TypeVar("T")


class Work(Enum):
    """Each kind has its own threads."""

    LIGHT = "light"
    HEAVY = "heavy"
    PARSER = "parser"  # it waits for a parser's process, which may hang


# It yields before each step but the first, which is light. The value is the next step's kind.
Steps = Generator[Work, None, T]


def run_steps(steps: Steps[T]) -> T:
    """Run every step on this thread."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
