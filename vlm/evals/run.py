"""An evaluation as the source of a batch job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vlm.batch.rows import Body, Outcome, Row, digest_of
from vlm.evals import prompts, stored
from vlm.evals.dataset import Dataset
from vlm.evals.protocols import find_protocol
from vlm.evals.records import Question, Record, Run
from vlm.evals.stamped import STAMP, StampedBackend

_TEMPERATURE = 0


@dataclass(frozen=True)
class Asking:
    protocol: str = "official"
    template: str | None = None
    max_tokens: int | None = None
    repeated_images: str = "every"


class EvalSource:
    def __init__(self, dataset: Dataset, asking: Asking, folder: Path, backend: StampedBackend, about: Body) -> None:
        """`about` holds settings to report, which the job itself checks when it resumes."""
        self._dataset, self._asking, self._backend, self._about = dataset, asking, backend, about
        protocol = find_protocol(dataset.selection.benchmark, asking.protocol)
        self._choice_template = asking.template or protocol.choice_template
        self._open_template = asking.template or protocol.open_template
        self._max_tokens = asking.max_tokens or protocol.max_tokens
        self.output = folder / stored.RESULTS
        self.inputs = dataset.files

    @property
    def settings(self) -> dict[str, Any]:
        selection = self._dataset.selection
        return {
            "benchmark": selection.benchmark,
            **({"variant": selection.variant} if selection.variant else {}),
            "protocol": self._asking.protocol,
            "split": selection.split,
            "prompt": {"multiple-choice": self._choice_template, "open": self._open_template},
            "max_tokens": self._max_tokens,
            "temperature": _TEMPERATURE,
            "repeated_images": self._asking.repeated_images,
        }

    def count(self) -> int:
        return len(self._dataset.questions)

    def rows(self) -> Iterator[Row]:
        for item in self._dataset.items():
            # Without the answer, so that a corrected answer key costs no new replies.
            digest = digest_of(item.text, item.question.options, list(item.images), *item.images.values())
            size = sum(map(len, item.images.values()))
            yield Row(item.question.id, digest, partial(self._body, item), item.question, size=size)

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        records, sittings = [], []
        for row, outcome in results:
            stamp = outcome.body.get(STAMP, {})
            records.append(_record(row.payload, outcome, stamp.get("seconds")))
            if stamp and stamp["sitting"] not in sittings:
                sittings.append(stamp["sitting"])
        selection = self._dataset.selection
        settings = self._about | {"model_identity": dict(self._backend.known_identity)} | self.settings
        settings |= {"data": self._dataset.origin, "subjects": selection.subjects or "all"}
        settings |= {"limit": selection.limit or "none", "answered_with": sittings}
        stored.write_run(Run(settings, records), path)

    def _body(self, item: prompts.Item) -> Body:
        template = self._choice_template if item.question.options else self._open_template
        content = prompts.content(item, template, repeat_images=self._asking.repeated_images == "every")
        messages = [{"role": "user", "content": content}]
        return {"messages": messages, "temperature": _TEMPERATURE, "max_tokens": self._max_tokens}


def _record(question: Question, outcome: Outcome, seconds: float | None) -> Record:
    if not outcome.ok or (reply := outcome.text) is None:
        return Record(question, None, error=outcome.error or "the server's reply has no message", seconds=seconds)
    usage = outcome.body.get("usage") or {}
    tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
    return Record(question, reply, None, outcome.body["choices"][0].get("finish_reason"), *tokens, seconds=seconds)
