"""What a job did."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class BatchSummary:
    output: Path
    total: int
    """The rows of the output. `failed` and `cut_off` count among all of these, whichever run answered them."""
    failed: int
    cut_off: int
    answered: int
    """The rows that this run did. The tokens and seconds are theirs, and leave out loading the model."""
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    removed: int
    """Rows that have left the input, whose results stay in the job's state."""
