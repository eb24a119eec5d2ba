"""What a job is made of: a source of rows, a backend that answers them, and their outcomes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from urllib.parse import unquote

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
DUPLICATE_ID = "duplicate_id"  # the code in the error of a row that repeats an id
ROWS_VERSION = "rows_version"  # in a source's settings; the first release had none
NO_ROWS = "the input has no rows; a generator can be read only once, so make it anew for each run"
Body = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    """Names the row from run to run. A later row with the same id gets an error and is not sent."""
    digest: str
    """Changes when the row's content does, and the row is then redone. See `digest_of`."""
    body: Callable[[], Body]
    """Makes an OpenAI request body, in a thread, only if the row is to be sent. May raise `RequestError`.

    In an image part, `{"type": "image_url", "image_url": {"url": X}}`, X may be `bytes` or a `Path`, and
    likewise in a `video_url` part. The body needs no "model"; the job adds a "seed" where there is none.
    """
    payload: Any = None
    """Whatever `Source.write` needs of the row. It is never stored."""
    endpoint: str = CHAT
    size: int = 0
    """About how many bytes the row itself holds, if that is many. It limits how far ahead the job reads."""
    reword: Callable[[str], str] | None = None
    """Puts a backend's error in the terms of the input, for a row whose request the user never sees."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """A row's reply or failure."""

    status: int
    """As in HTTP: 200 is an answer."""
    body: Body
    """OpenAI's completion, or its `{"error": {"message": ...}}`."""

    @classmethod
    def failure(cls, message: str, status: int = 400, param: str | None = None) -> "Outcome":
        kind = "invalid_request_error" if status < 500 else "server_error"
        return cls(status, {"error": {"message": message, "type": kind, "param": param, "code": None}})

    def reworded(self, reword: Callable[[str], str]) -> "Outcome":
        if self.error is None or not isinstance(details := self.body.get("error"), dict):
            return self
        return Outcome(self.status, self.body | {"error": details | {"message": reword(self.error)}})

    @property
    def ok(self) -> bool:
        return self.status == 200

    @property
    def error(self) -> str | None:
        """Why the row failed, or None."""
        if self.ok:
            return None
        error = self.body.get("error", self.body)
        return str(error.get("message", error) if isinstance(error, dict) else error)

    @property
    def text(self) -> str | None:
        """The first choice's text or refusal, or None if there is no message."""
        try:
            message = self.body["choices"][0]["message"]
            content = message.get("refusal") or message.get("content") or ""
            if isinstance(content, list):  # some servers answer in parts, with their reasoning in a part of its own
                return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
        except (LookupError, TypeError, AttributeError):
            return None
        return str(content)

    @property
    def reasoning(self) -> str | None:
        """What the first choice thought before its answer, if anything."""
        try:
            message = self.body["choices"][0]["message"]
            if isinstance(content := message.get("content"), list):  # as Mistral's API answers
                thoughts = [part.get("thinking") or "" for part in content if part.get("type") == "thinking"]
                texts = (each if isinstance(each, str) else "".join(p["text"] for p in each) for each in thoughts)
                if text := "".join(texts):
                    return text
            found = message.get("reasoning") or message.get("reasoning_content")
        except (LookupError, TypeError, AttributeError):
            return None
        return found if found and isinstance(found, str) else None

    @property
    def cut_off(self) -> bool:
        """Whether a reply ran out of tokens, or was stopped as it looped."""
        reasons = (choice.get("finish_reason") for choice in self.body.get("choices") or ())
        return self.body.get("status") == "incomplete" or any(reason in ("length", "repetition") for reason in reasons)


class Source(Protocol):
    """Reads a job's rows, and writes its output."""

    @property
    def output(self) -> Path:
        """The finished file. The job keeps its state beside it."""

    @property
    def inputs(self) -> Iterable[Path]:
        """The files or folders that are read, which the output must not replace."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Whatever changes every answer (prompt, schema, sampling), as JSON. A resume with others is refused."""

    @property
    def skipped(self) -> int:
        """How many of the input's files are not rows. Asked after `rows`."""

    def count(self) -> int | None:
        """How many rows there are, if that is cheap to tell."""

    def rows(self) -> Iterator[Row]:
        """The rows in input order, lazily. A job reads them several times, so leave slow work to `Row.body`."""

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        """Write every row, in input order, to `path`: a temporary file with the output's suffix, renamed later."""


@runtime_checkable
class VersionedSource(Protocol):
    """A source that makes other rows of an input than the first release did. Its settings hold `ROWS_VERSION`."""

    def use_version_1_rows(self, settings: Body, stored: Body) -> Body:
        """Make the first release's rows from now on, and return `settings` as that release would have had them."""


@runtime_checkable
class ReasoningSource(Protocol):
    """A source whose output has a place for reasoning only if there is some."""

    def expect_reasoning(self) -> None:
        """Called before `write`, if a stored reply has reasoning."""


@runtime_checkable
class VersionedBackend(Protocol):
    """A backend that can answer as the first release did, which left reasoning in a reply's text."""

    def use_version_1_replies(self) -> None:
        """Called after `identity`, and before the model loads."""


class Backend(Protocol):
    """Answers rows. Building one must be cheap: the job opens a session only if there is a row to send.

    A backend that is also a context manager is entered first, in the caller's thread, where Ctrl-C reaches it.
    """

    def identity(self) -> Mapping[str, Any]:
        """The model and whatever else changes answers, as JSON. Asked before `session`; it may block."""

    def session(self) -> AbstractAsyncContextManager[object]:
        """Load the model or open the connections, and release them at the end."""

    @property
    def concurrency(self) -> int:
        """How many rows to keep in flight. Asked inside `session`."""

    async def answer(self, body: Body, endpoint: str = CHAT) -> Outcome:
        """Answer one request. A bad row gives a failed `Outcome`; an exception stops the job and records nothing."""


def digest_of(*parts: object) -> str:
    """A digest of bytes and of JSON-like values, in which the order of a mapping's keys counts."""
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, default=str, separators=(",", ":")).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def shortened(text: str, length: int = 120) -> str:
    """Both ends of a text that is too long to quote in an error."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[3 - length // 2 :]}"


def size_and_mtime(image: bytes | str | Path) -> tuple[int, int] | None:
    """The size and modification time of an image file or `file:` URL, or None for anything else."""
    if isinstance(image, str) and image[:5].lower() == "file:":
        image = Path(unquote(re.sub(r"^//[^/]*", "", image[5:]), errors="surrogateescape"))
    if not isinstance(image, Path):
        return None
    try:
        status = image.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
