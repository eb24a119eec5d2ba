"""Slow work cut into steps, so that requests can take turns on a few threads, and stop between any two steps."""

from collections.abc import Callable, Generator, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Work(Enum):
    """Each kind has its own threads."""

    LIGHT = "light"
    HEAVY = "heavy"
    PARSER = "parser"  # it waits for a parser's process, which may hang


class Job(NamedTuple):
    """A step that may run beside others of its request."""

    work: Work
    run: Callable[[], None]


# It yields before each step but the first, which is light. The value is the next step's kind, or jobs that must all
# end before the next step, which is then light. If some fail, the earliest one's error ends the work.
Steps = Generator[Work | Sequence[Job], None, T]


def run_steps(steps: Steps[T]) -> T:
    """Run every step on this thread."""
    try:
        while True:
            if not isinstance(jobs := next(steps), Work):
                for job in jobs:
                    job.run()
    except StopIteration as end:
        return end.value
