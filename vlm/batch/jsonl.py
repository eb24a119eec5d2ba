"""OpenAI's batch files: a request on each line of the input, and a response on each line of the output."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vlm.batch.rows import (
    CHAT,
    COMPLETIONS,
    DUPLICATE_ID,
    NO_ROWS,
    RESPONSES,
    ROWS_VERSION,
    Body,
    Outcome,
    Row,
    digest_of,
    size_and_mtime,
)
from vlm.errors import ConfigError, RequestError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
_FILE_PARTS = {"image_url": "url", "video_url": "url", "file": "file_data"}  # each with the key of its URL
_INPUT_URLS = ("image_url", "file_url", "file_data")  # in the parts of a Responses request


class _Line(NamedTuple):
    custom_id: str | int | None
    fault: str | None
    """Why the line is no request. Not taken from the journal, because its line number may have changed."""


class JsonlSource:
    skipped = 0

    def __init__(self, path: Path, output: Path) -> None:
        if output.suffix.lower() in TABLE_SUFFIXES:
            raise ConfigError(f"a batch file's output is JSONL, not {output.suffix}; a table needs --prompt")
        self._path = path
        self.output = output
        self.inputs: Iterable[Path] = [path]
        self.settings: Mapping[str, Any] = {"kind": "openai-batch", ROWS_VERSION: 2}
        self._file_parts = _FILE_PARTS

    def use_version_1_rows(self, settings: Body, stored: Body) -> Body:
        self._file_parts = {"image_url": "url"}
        return settings

    def count(self) -> None:
        return None

    def rows(self) -> Iterator[Row]:
        first = True
        for number, text in enumerate(self._lines(), start=1):
            if text := text.strip().strip("\ufeff\x1a").strip():  # joined files keep BOMs and Ctrl-Z
                if first and text.startswith("["):
                    raise ConfigError(f"{self._path} begins a JSON array; a batch file has one object on each line")
                first = False
                yield _row(text, number, self._file_parts)

    def write(self, results: Iterator[tuple[Row, Outcome]], path: Path) -> None:
        # A lone surrogate is then written as JSON would escape it.
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for number, (row, outcome) in enumerate(results):
                file.write(json.dumps(_output_line(row, outcome, number), ensure_ascii=False) + "\n")

    def _lines(self) -> Iterator[str]:
        with self._path.open("rb") as file:
            head = file.read(4)
        if head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
            raise ConfigError(f"{self._path} is compressed; unpack it, or pipe it in with -i -")
        encoding = json.detect_encoding(head)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        try:
            with self._path.open(encoding=encoding, errors=errors) as lines:
                yield from lines
        except UnicodeError as error:
            raise ConfigError(f"{self._path} begins as {encoding} text, and does not go on so: {error}") from None


def write_lines(requests: Iterable[Any], path: Path) -> None:
    """Save requests from Python as a batch file. A string is a line as it stands."""
    with path.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for number, request in enumerate(requests, start=1):
            if number == 1 and isinstance(request, Mapping) and not request.keys() & {"custom_id", "body"}:
                raise ConfigError("rows of a table need a prompt; without one, each has a custom_id and a body")
            try:
                line = request.rstrip("\r\n") if isinstance(request, str) else json.dumps(request)
            except (TypeError, ValueError, RecursionError) as error:
                raise ConfigError(f"row {number} is not a line of a batch file, which is JSON: {error}") from None
            file.write(f"{line}\n")
        if not file.tell():
            raise ConfigError(NO_ROWS)


def _row(text: str, number: int, file_parts: Mapping[str, str]) -> Row:
    custom_id = None
    try:
        request = _parse_line(text)
        custom_id = _custom_id(request)
        if not text.isascii() and not _is_unicode(text):
            raise RequestError("the line is not UTF-8; save the file as UTF-8")
        endpoint, body = _endpoint_and_body(request)
    except RequestError as error:
        fault = f"line {number}: {error}"
        row_id = f"\0line {number}" if custom_id is None else str(custom_id)
        return Row(row_id, digest_of(text), partial(_refuse, fault), _Line(custom_id, fault))
    # Only the top level is sorted: the order of a schema's properties changes the reply.
    digest = digest_of(endpoint, dict(sorted(body.items())), *_file_stats(endpoint, body, file_parts))
    return Row(str(custom_id), digest, body.copy, _Line(custom_id, None), endpoint, len(text))


def _file_stats(endpoint: str, body: Body, file_parts: Mapping[str, str]) -> list[object]:
    """The size and time of each `file:` URL, so that the row is redone when one changes."""

    def objects(items: object, key: str) -> list[Any]:
        return (
            [item[key] for item in items if isinstance(item, dict) and key in item] if isinstance(items, list) else []
        )

    urls = [
        value.get(key) if isinstance(value, dict) else value
        for content in objects(body.get("messages"), "content")
        for kind, key in file_parts.items()
        for value in objects(content, kind)
    ]
    if endpoint == RESPONSES:
        contents = [content for key in ("content", "output") for content in objects(body.get("input"), key)]
        urls = [url for parts in contents for key in _INPUT_URLS for url in objects(parts, key)]
    return [found for url in urls if isinstance(url, str) and (found := size_and_mtime(url))]


def _parse_line(text: str) -> Body:
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise RequestError("the JSON is nested too deeply, or has too long a number") from None
    if not isinstance(request, dict):
        raise RequestError("a line must be a JSON object with a custom_id and a body")
    return request


def _custom_id(request: Body) -> str | int:
    custom_id = request.get("custom_id")
    if custom_id is None or custom_id == "":
        raise RequestError("custom_id is missing")
    if type(custom_id) not in (str, int):
        raise RequestError("custom_id must be a string")
    return custom_id


def _endpoint_and_body(request: Body) -> tuple[str, Body]:
    endpoint, body = request.get("url", CHAT), request.get("body")
    if str(request.get("method", "POST")).upper() != "POST":
        raise RequestError("method must be POST")
    if endpoint not in (CHAT, COMPLETIONS, RESPONSES):
        raise RequestError(f"url must be {CHAT}, {COMPLETIONS} or {RESPONSES}, not {str(endpoint)[:80]!r}")
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object")
    if body.get("stream"):
        raise RequestError("a row of a batch cannot be streamed; leave out stream")
    return endpoint, body


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _refuse(fault: str) -> Body:
    raise RequestError(fault)


def _output_line(row: Row, outcome: Outcome, number: int) -> Body:
    custom_id, fault = row.payload
    error = outcome.body.get("error")
    repeated = isinstance(error, dict) and error.get("code") == DUPLICATE_ID
    name = digest_of(row.id, row.digest, number if repeated else None)
    # Whoever looks replies up by id must find the first row's, and not the error of its repeat.
    line = {"id": f"batch_req_{name}", "custom_id": None if repeated else custom_id}
    if repeated:
        return line | {"response": None, "error": {"code": DUPLICATE_ID, "message": outcome.error}}
    if fault:
        return line | {"response": None, "error": {"code": "invalid_line", "message": fault}}
    response = {"status_code": outcome.status, "request_id": f"req_{name}", "body": outcome.body}
    failure = None if outcome.ok else {"code": "request_failed", "message": outcome.error}
    return line | {"response": response, "error": failure}
