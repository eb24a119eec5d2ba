"""Resuming a job: whether the stored results may be used, which rows are left, and writing the output."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm.batch.rows import DUPLICATE_ID, ROWS_VERSION, Outcome, ReasoningSource, Row, Source, VersionedSource, shortened
from vlm.batch.store import Index, Journal, begins_with, partial_file, publish, sha256_of
from vlm.errors import ConfigError, VLMError

_REMEDY = "name another output, or pass --overwrite (overwrite=True) to discard the results and start again"


class JobState:
    """A job's rows matched with its journal. Call `resume` or `start_over` first."""

    def __init__(self, source: Source, output: Path, journal: Journal, index: Index, derived: Sequence[Path]) -> None:
        self._source, self._output, self._journal, self._index = source, output, journal, index
        self._derived = derived
        self._pending_settings: Mapping[str, Any] | None = None
        self._old_output_sha256 = sha256_of(output)
        self.is_version_1 = False  # whether the first release began the job

    def start_over(self, settings: Mapping[str, Any]) -> None:
        """Ignore the stored results. They stay on disk until the first new one, in case the model fails to load."""
        self._index.clear()
        self._pending_settings = settings

    def resume(self, settings: Mapping[str, Any]) -> None:
        """Use the stored results. Refuses other settings, and an output that the job did not write."""
        stored = self._journal.read_settings()
        if stored is not None:
            self._index.update()
            if self._index.answered():
                settings = _comparable(self._with_stored_rows(settings, stored), stored)
        if stored is not None and stored != settings and self._index.answered():
            raise ConfigError(
                f"{self._output} was begun with other settings: {'; '.join(_differences(stored, settings))}. "
                f"Go back to those, {_REMEDY}"
            )
        if self._old_output_sha256 and self._old_output_sha256 not in self._index.outputs:
            if stored is None:
                raise ConfigError(f"{self._output} exists, and has no {self._journal.path.name} beside it; {_REMEDY}")
            if not self._output_is_truncated():
                raise ConfigError(
                    f"{self._output} is not as this job wrote it; move it away, and the job will write it again"
                )
        if stored != settings:
            self.start_over(settings)

    def check_same_input(self) -> None:
        """Refuse an input that has none of the answered ids. Call it after a pass over `rows`."""
        if 0 < self._index.removed() == self._index.answered():
            raise ConfigError(
                f"{self._output} belongs to another input, with none of these ids (without --id-column, a table's rows "
                f"are known by all their cells; and each page has its own id); {_REMEDY}"
            )

    def rows(self, retry_failed: bool) -> Iterator[tuple[Row, bool]]:
        """Each row, and whether it is still to do."""
        for row, found in self._index.match(self._source.rows()):
            yield row, found is None or (retry_failed and found != "duplicate" and not found.ok)

    def record(self, row: Row, outcome: Outcome) -> None:
        self._discard_old_results()
        self._journal.add_result(row, outcome)

    def finish(self) -> Counter[str]:
        """Write the output, and count its rows: "total", "failed", "cut_off" and "removed"."""
        self._discard_old_results()
        self._index.update()
        counts: Counter[str] = Counter()

        def results() -> Iterator[tuple[Row, Outcome]]:
            for row, outcome in self._outcomes():
                if outcome is None:
                    raise VLMError(
                        f"the input changed while the job ran, at the row {shortened(row.id)!r}; run the job again"
                    )
                counts.update(total=1, failed=int(not outcome.ok), cut_off=int(outcome.cut_off))
                yield row, outcome

        with partial_file(self._output) as partial:
            self._write(results(), partial)
            if sha256_of(self._output) not in (None, self._old_output_sha256):
                raise VLMError(f"{self._output} changed while the job ran; move it away, and run the job again")
            # Journal first: after a crash between the two steps, the job must still know the output as its own.
            if (sha256 := sha256_of(partial)) and sha256 not in self._index.outputs:
                self._journal.add_output(sha256)
            publish(partial, self._output)
        counts["removed"] = self._index.removed()
        return counts

    def _write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        # A job of the first release keeps the columns that it began with.
        if self._index.has_reasoning and not self.is_version_1 and isinstance(self._source, ReasoningSource):
            self._source.expect_reasoning()
        self._source.write(results, path)

    def _with_stored_rows(self, settings: Mapping[str, Any], stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """A job of the first release keeps the rows that it began with."""
        if not isinstance(self._source, VersionedSource) or ROWS_VERSION in stored.get("source", {}):
            return settings
        self.is_version_1 = True
        source = {name: value for name, value in settings["source"].items() if name != ROWS_VERSION}
        return {**settings, "source": self._source.use_version_1_rows(source, stored.get("source", {}))}

    def _discard_old_results(self) -> None:
        """Carry out a pending `start_over`."""
        if self._pending_settings is not None:
            # Left in place, these would be taken for results of the new job.
            for path in self._derived:
                path.unlink(missing_ok=True)
            if self._old_output_sha256 and sha256_of(self._output) == self._old_output_sha256:
                self._output.unlink()
            self._journal.restart(self._pending_settings)
            self._index.outputs.clear()
            self._pending_settings = None

    def _outcomes(self) -> Iterator[tuple[Row, Outcome | None]]:
        for number, (row, found) in enumerate(self._index.match(self._source.rows()), start=1):
            if found == "duplicate":
                outcome = Outcome.failure(
                    f"row {number} has the id {shortened(row.id)!r}, which an earlier row has too"
                )
                outcome.body["error"]["code"] = DUPLICATE_ID
                yield row, outcome
            else:
                yield row, None if found is None else self._journal.outcome_at(found.offset)

    def _output_is_truncated(self) -> bool:
        """Whether the output is a prefix of what the journal gives, so that replacing it loses nothing."""
        with partial_file(self._output) as partial:
            self._write(((row, outcome) for row, outcome in self._outcomes() if outcome), partial)
            return begins_with(partial, self._output)


def _comparable(settings: Mapping[str, Any], stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The first release did not record which of LongRoPE's factors a job used, and its jobs must still resume."""
    backend = dict(settings["backend"])
    if (length := backend.pop("max_model_len", None)) and {**settings, "backend": backend} == stored:
        logging.getLogger("vlm").warning(
            "The journal does not say what max_model_len the job began with. It is now %s; keep it as it was", length
        )
        return stored
    return settings


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now)
        elif was != now or (name in old) != (name in new):
            yield f"{name} was {_shown(was)} and is now {_shown(now)}"


def _shown(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
