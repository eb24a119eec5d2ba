"""`vlm eval mmmu --model MODEL` and `vlm eval table --data FILE --model MODEL`"""

import argparse
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vlm
from vlm.batch.rows import digest_of
from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.table_flags import add_table_flags, table_options
from vlm.cli.terminal import printable
from vlm.cli.values import positive
from vlm.config import EngineConfig
from vlm.errors import ConfigError, VLMError
from vlm.evals.benchmarks import BENCHMARKS, SPLIT_SIZES, TABLE, VARIANTS, parse_subjects
from vlm.evals.compare import compare, comparison_text
from vlm.evals.dataset import Dataset, Selection, find_files
from vlm.evals.job import TimedBackend
from vlm.evals.prompts import PROTOCOLS, find_protocol, read_template
from vlm.evals.report import make_report, report_text
from vlm.evals.results import Run, load_run
from vlm.evals.run import EvalOptions, evaluate
from vlm.evals.table import report as table_report
from vlm.evals.table import run as table_run
from vlm.evals.table.columns import TableOptions
from vlm.evals.table.metrics import METRICS
from vlm.evals.table.questions import SUFFIXES, QuestionTable
from vlm.user_files import user_path

_ENGINE_FLAGS = ("model_argument", *EngineConfig.__struct_fields__)
_MMMU_ASKING = ("split", "variant", "subjects", "prompt_template", "repeated_images")
_TABLE_ASKING = (
    *("prompt", "prompt_file", "system_prompt", "schema", "temperature", "keep_special_tokens", "sampling_params"),
    *("image_columns", "no_images"),
)
_RUN_FLAGS = (
    *("url", "api_key", "limit", "max_tokens", "concurrency", "output", "retry_failed", "overwrite"),
    *(*_MMMU_ASKING, *_TABLE_ASKING, *_ENGINE_FLAGS),
)
_SWITCHES = ("keep_special_tokens", "no_images")  # False unless given
_IMAGE_OPTIONS = (
    "max_image_edge",
    "mm_processor_kwargs",
    "keep_newest_images",
    "limit_mm_per_prompt",
    "media_io_kwargs",
)


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add(
        "benchmark",
        nargs="?",
        choices=BENCHMARKS,
        metavar="BENCHMARK",
        help="mmmu, mmmu-pro, or table for your own questions",
    )
    add("--url", help="ask this OpenAI-compatible server in place of loading a model; --model names its model")
    add("--api-key", metavar="KEY", help="for --url (default: $VLLM_API_KEY, then $OPENAI_API_KEY)")
    add(
        "--concurrency",
        type=positive,
        metavar="N",
        help="questions in flight (default: 64 for --url, else a full engine)",
    )
    add("-o", "--output", type=user_path, metavar="FOLDER", help="for replies and report (default: in eval-results/)")
    add("--retry-failed", action=argparse.BooleanOptionalAction, help="ask the failed questions again")
    add("--overwrite", action=argparse.BooleanOptionalAction, help="discard the folder's replies and start again")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--data", metavar="PATH", help="your table; for MMMU, a folder, file or hub dataset (default: MMMU's own)")
    add("--limit", type=positive, metavar="N", help="only this many: a table's first, or from each subject in turn")

    add = parser.add_argument_group("MMMU and MMMU-Pro").add_argument
    add("--split", choices=SPLIT_SIZES["mmmu"], help="default: validation; mmmu-pro has only test")
    add("--variant", choices=VARIANTS, help="MMMU-Pro's config (default: standard-10)")
    add("--subjects", action="extend", nargs="+", metavar="NAME", help="subjects or disciplines (default: all)")
    add("--protocol", choices=PROTOCOLS, help="official (default) answers directly; mistral and MMMU-Pro's cot reason")
    add("--prompt-template", type=user_path, metavar="FILE", help="your own prompt, with {question} and {options}")
    add("--repeated-images", choices=("every", "first"), help="send an image at every marker (default), or its first")

    table = parser.add_argument_group("a table of your own", "--max-tokens is also for MMMU")
    add = table.add_argument
    add(
        "--metric",
        type=lambda name: name.lower().replace("-", "_"),
        choices=METRICS,
        help="the headline, and what --compare tests (default: anls, or with no questions edit_distance)",
    )
    add("--question-column", metavar="NAME", help="default: question, query or prompt")
    add(
        "--answer-column",
        action="append",
        dest="answer_columns",
        metavar="NAME",
        help="a column of accepted answers; may be repeated (default: answer, answer_2 and so on)",
    )
    add("--answer-separator", metavar="TEXT", help="what separates several accepted answers in one cell, such as '|'")
    add_table_flags(table, max_tokens_default="the protocol's; for a table 128, or with --prompt all that fit")

    add = parser.add_argument_group("saved replies, with no model").add_argument
    add("--rescore", type=user_path, metavar="PATH", help="score a run, or the output of the benchmark's own scripts")
    add(
        "--compare",
        type=user_path,
        nargs="+",
        metavar="PATH",
        help="test whether two runs differ, question by question",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    if not args.benchmark:
        raise ConfigError("name a benchmark: vlm eval mmmu, vlm eval mmmu-pro, or for your own data vlm eval table")
    if is_table := args.benchmark == TABLE:
        _refuse(args, ("protocol", *_MMMU_ASKING), "vlm eval table; it is for MMMU")
        if args.data is None and Path(args.model_argument or "").suffix.lower() in SUFFIXES:
            args.data, args.model_argument = args.model_argument, None  # vlm eval table FILE --model MODEL
    else:
        _refuse(args, ("metric", *table_run.READING_OPTIONS, *_TABLE_ASKING), f"{args.benchmark}; it is for a table")
    if args.compare:
        _refuse(args, ("rescore", *_RUN_FLAGS), "--compare, which reads saved replies")
        if len(args.compare) != 2:
            raise ConfigError(f"--compare takes two runs, not {len(args.compare)}")
        a, b = (_saved_run(args, path, "--compare") for path in args.compare)
        result = table_report.compare(a, b, args.metric) if is_table else compare(a, b, args.protocol)
        _show(args, result, table_report.comparison_text if is_table else comparison_text)
        return

    seed = getattr(args, "seed", 0)
    if args.rescore:
        _refuse(args, _RUN_FLAGS, "--rescore, which reads saved replies", allowed=() if is_table else ("seed",))
        saved = _saved_run(args, args.rescore, "--rescore")
        report = table_report.make_report(saved, args.metric) if is_table else make_report(saved, args.protocol, seed)
    else:
        report = _evaluate_table(args, seed) if is_table else _evaluate_mmmu(args, seed)
    _show(args, report, table_report.report_text if is_table else report_text)
    if report["failed"] and not args.rescore:
        raise VLMError(
            f"{report['failed']} of {report['total']} questions failed and score wrong; --retry-failed asks them "
            f"again. The first was {report['first_error']}"
        )


def _show(args: argparse.Namespace, result: dict[str, Any], as_text: Callable[[dict[str, Any]], str]) -> None:
    print(json.dumps(result, indent=2) if args.json else printable(as_text(result)))


def _saved_run(args: argparse.Namespace, path: Path, flag: str) -> Run:
    if args.benchmark != TABLE:
        _refuse(args, ("data",), f"{flag}, which reads saved replies")
        return load_run(path, args.benchmark)
    saved = load_run(path, TABLE)
    if args.data:
        return table_run.with_answers_from(saved, user_path(args.data), _reading_options(args))
    _refuse(args, table_run.READING_OPTIONS, f"{flag}, unless --data names the table to read again")
    logging.getLogger("vlm").info("the answers are those saved in %s; --data TABLE takes corrected ones", path)
    return saved


def _reading_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in table_run.READING_OPTIONS if (value := getattr(args, name)) is not None}


def _evaluate_table(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    if not args.data:
        raise ConfigError("name the table with --data: a .csv, .tsv, .parquet or .jsonl file of questions and answers")
    if args.url:
        _refuse(args, ("download_dir", "hf_token"), "--url; give it to the server")
    options = TableOptions(**table_options(args) | _reading_options(args), limit=args.limit)
    table = QuestionTable(user_path(args.data), options)
    backend, model_settings = _remote_backend(args) if args.url else _local_backend(args)
    folder = args.output or _default_folder(model_settings["model"], [TABLE, table.path.stem])
    retry_failed, overwrite = bool(args.retry_failed), bool(args.overwrite)
    return table_run.evaluate(
        table, args.metric, backend, folder, model_settings, seed=seed, retry_failed=retry_failed, overwrite=overwrite
    )


def _evaluate_mmmu(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    selection = _selection(args)
    template = read_template(args.prompt_template) if args.prompt_template else None
    options = EvalOptions(args.protocol or "official", template, args.max_tokens, args.repeated_images or "every")
    find_protocol(args.benchmark, options.protocol)
    backend, model_settings = _remote_backend(args) if args.url else _local_backend(args)
    files = find_files(selection, args.data, getattr(args, "download_dir", None), getattr(args, "hf_token", None))
    dataset = Dataset(files, selection)

    folder = args.output or _default_folder(model_settings["model"], _words_for(selection, options.protocol))
    retry_failed, overwrite = bool(args.retry_failed), bool(args.overwrite)
    return evaluate(
        dataset, options, backend, folder, model_settings, seed=seed, retry_failed=retry_failed, overwrite=overwrite
    )


def _selection(args: argparse.Namespace) -> Selection:
    splits = list(SPLIT_SIZES[args.benchmark])
    if args.split not in (None, *splits):
        raise ConfigError(f"{args.benchmark} has no {args.split} split, only {', '.join(splits)}")
    if args.benchmark == "mmmu":
        _refuse(args, ("variant",), "mmmu; use vlm eval mmmu-pro")
    variant = args.variant or ("standard-10" if args.benchmark == "mmmu-pro" else None)
    subjects = parse_subjects(args.subjects) if args.subjects else None
    return Selection(args.benchmark, args.split or splits[0], variant, subjects, args.limit)


def _local_backend(args: argparse.Namespace) -> tuple[TimedBackend, dict[str, Any]]:
    _refuse(args, ("api_key",), "a model in this process; add --url")
    options = engine_options(args)

    from vlm.batch.local import LocalBackend

    engine = {name: value for name, value in options.items() if name not in ("model", "hf_token")}
    images = {name: engine[name] for name in _IMAGE_OPTIONS if name in engine}
    session_settings = {"version": vlm.__version__, "engine_options": engine}
    backend = TimedBackend(LocalBackend(**options), session_settings, args.concurrency)
    [name] = EngineConfig.from_options(**options).served_names(())
    return backend, {"model": name, "images": images or "the model's defaults"}


def _remote_backend(args: argparse.Namespace) -> tuple[TimedBackend, dict[str, Any]]:
    allowed = ("model", "model_argument", "seed", "download_dir", "hf_token")
    _refuse(args, _ENGINE_FLAGS, "--url; give it to the server", allowed)

    from vlm.batch.remote import RemoteBackend

    remote = RemoteBackend(
        args.url, args.model_argument or getattr(args, "model", None), args.api_key, args.concurrency
    )
    backend = TimedBackend(remote, {"version": vlm.__version__, "url": remote.url})
    return backend, {"model": backend.identity()["model"], "images": "sent unchanged; the server sizes them"}


def _words_for(selection: Selection, protocol: str) -> list[str]:
    words = [selection.benchmark, selection.variant or selection.split, protocol]
    if subjects := selection.subjects:
        words += subjects if len(subjects) <= 3 else [f"{len(subjects)}-subjects-{digest_of(subjects)[:6]}"]
    return words


def _default_folder(model: str, words: list[str]) -> Path:
    return Path("eval-results", re.sub(r"[^\w.-]+", "_", Path(model).name).strip(".") or "model", "-".join(words))


def _refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str, allowed: tuple[str, ...] = ()) -> None:
    """Raise if any of these flags was given."""
    for name in names:
        value = getattr(args, name, None)
        if name not in allowed and value is not None and (value or name not in _SWITCHES):
            flag = "MODEL" if name == "model_argument" else f"--{name.replace('_columns', '_column').replace('_', '-')}"
            raise ConfigError(f"{flag} has no effect with {reason}")
