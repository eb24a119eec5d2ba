"""Slow work cut into steps, so that requests can take turns on a few threads, and stop between any two steps."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

# It yields before each step but the first, which is light. The value says whether the next step is heavy.
Steps = Generator[bool, None, T]


def run_steps(steps: Steps[T]) -> T:
    """Run every step on this thread."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
