"""`run_batch`: picks the source and the backend that the arguments ask for."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from vlm.batch.job import run_job
from vlm.batch.jsonl import TABLE_SUFFIXES, JsonlSource, write_lines
from vlm.batch.local import LocalBackend
from vlm.batch.rows import Backend, Source
from vlm.batch.store import sha256_of
from vlm.batch.summary import BatchSummary
from vlm.batch.tables import table_source
from vlm.batch.tables.kinds import kind_of_file
from vlm.batch.tables.request import Schema
from vlm.errors import ConfigError, VLMError
from vlm.sampling_params import SamplingParams
from vlm.user_files import user_path


def run_batch(
    input: str | PathLike[str] | Iterable[Mapping[str, Any]],
    output: str | PathLike[str],
    model: str | PathLike[str] | None = None,
    *,
    prompt: str | Path | None = None,
    system_prompt: str | Path | None = None,
    schema: Schema | None = None,
    sampling_params: SamplingParams | Mapping[str, Any] | None = None,
    image_columns: str | Sequence[str] | None = None,
    id_column: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    pages: str | int | Iterable[int] | None = None,
    file_types: str | Sequence[str] | None = None,
    url: str | None = None,
    api_key: str | None = None,
    concurrency: int | None = None,
    served_model_name: str | Sequence[str] | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> BatchSummary:
    """Answer every row of an OpenAI batch file, or with `prompt`, of a folder, a table or a PDF.

    `input` may also be an iterable of dicts: a table's rows with `prompt`, and a batch file's lines without it.
    Calling it again resumes. `options` are those of `LLM`. See docs/batch.md and docs/tables.md.
    """
    if type(seed) is not int:
        raise ConfigError(f"seed must be an integer, not {seed!r}")
    if os.fspath(output) == "-" or _is_url(os.fspath(output)):
        raise ConfigError("the output must be a local file, because the job keeps its journal beside it")
    table_options: dict[str, Any] = {
        **{"prompt": prompt, "system_prompt": system_prompt, "schema": schema, "sampling_params": sampling_params},
        **{"image_columns": image_columns, "id_column": id_column, "delimiter": delimiter, "encoding": encoding},
        **{"pages": pages, "file_types": file_types},
    }
    if served_model_name:
        options["served_model_name"] = served_model_name
    if url:
        backend = _remote_backend(url, model, api_key, concurrency, options)
    else:
        backend = _local_backend(model, seed, options)
        if api_key is not None or concurrency is not None:
            raise ConfigError("api_key and concurrency go with a url; a local engine runs max_num_seqs rows at once")
    with _open_source(input, user_path(output), table_options) as source:
        summary = run_job(source, backend, seed=seed, retry_failed=retry_failed, overwrite=overwrite, progress=progress)
    if summary.failed:
        logging.getLogger("vlm").warning("%d of %d rows failed; %s says why", summary.failed, summary.total, output)
    return summary


@contextmanager
def _open_source(input: Any, output: Path, table_options: dict[str, Any]) -> Iterator[Source]:
    if isinstance(input, str | PathLike):
        with _as_local_path(os.fspath(input)) as path:
            yield _choose_source(path, output, table_options)
    elif isinstance(input, bytes | Mapping) or not isinstance(input, Iterable):
        raise ConfigError(f"the input must be a path, a URL or an iterable of dicts, not {type(input).__name__}")
    elif table_options["prompt"] is not None:
        yield table_source(input, output, **table_options)
    else:
        with tempfile.TemporaryDirectory(prefix="vlm-batch-") as folder:
            # The source comes first, so that a bad option does not use up a generator.
            source = _choose_source(path := Path(folder, "input.jsonl"), output, table_options)
            write_lines(input, path)
            yield source


def _choose_source(path: Path, output: Path, table_options: dict[str, Any]) -> Source:
    given = [name for name, value in table_options.items() if value is not None]
    if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES or "prompt" in given or kind_of_file(path):
        return table_source(path, output, **table_options)
    if given:
        raise ConfigError(f"{given[0]} is for folders and tables; each line of a batch file brings its own settings")
    return JsonlSource(path, output)


def _local_backend(model: str | PathLike[str] | None, seed: int, options: dict[str, Any]) -> Backend:
    if not model:
        raise ConfigError("name a model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or the url of a server")
    return LocalBackend(model, seed=seed, **options)


def _remote_backend(
    url: str, model: str | PathLike[str] | None, api_key: str | None, concurrency: int | None, options: dict[str, Any]
) -> Backend:
    from vlm.batch.remote import RemoteBackend

    if options:
        raise ConfigError(f"{min(options)} cannot go with a url: the server has its own engine options")
    return RemoteBackend(url, os.fspath(model) if model else None, api_key, concurrency)


@contextmanager
def _as_local_path(name: str) -> Iterator[Path]:
    """The input's path. A job reads it several times, so a download or a pipe is first copied to a temporary file."""
    path = user_path(name)
    if name != "-" and not _is_url(name):
        if not path.exists():
            raise ConfigError(f"the input {name} does not exist")
        if path.is_file() or path.is_dir():
            yield path
            return
    with tempfile.TemporaryDirectory(prefix="vlm-batch-") as folder:
        try:
            copy = Path(folder) / f"input{Path(urlsplit(name).path).suffix}"
            with copy.open("wb") as file:
                if _is_url(name):
                    _download(name, file)
                elif name == "-":
                    shutil.copyfileobj(sys.stdin.buffer, file)
                else:
                    with path.open("rb") as pipe:
                        shutil.copyfileobj(pipe, file)
            if kind_of_file(copy) and (sha256 := sha256_of(copy)):
                # A PDF is known by its size and time. With a time made from its content, the next copy resumes.
                os.utime(copy, (0, int(sha256[:7], 16)))
        except (OSError, ValueError) as error:
            raise VLMError(f"cannot copy the input to {folder}: {error}") from None
        yield copy


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _download(url: str, file: BinaryIO) -> None:
    import httpx

    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            if not response.is_success:
                raise VLMError(f"cannot download the input: the server answered {response.status_code}")
            file.writelines(response.iter_bytes())
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise VLMError(f"cannot download the input: {str(error) or type(error).__name__}") from None
