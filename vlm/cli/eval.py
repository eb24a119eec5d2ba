"""`vlm eval mmmu --model MODEL`"""

import argparse
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.terminal import printable
from vlm.cli.values import positive
from vlm.config import EngineConfig
from vlm.errors import ConfigError, VLMError
from vlm.evals.benchmarks import BENCHMARKS, SPLIT_SIZES, VARIANTS, parse_subjects
from vlm.evals.compare import compare, comparison_text
from vlm.evals.dataset import Dataset, Selection, find_files
from vlm.evals.prompts import PROTOCOLS, find_protocol, read_template
from vlm.evals.report import make_report, report_text
from vlm.evals.results import load_run
from vlm.user_files import user_path

if TYPE_CHECKING:
    from vlm.evals.run import TimedBackend

_ENGINE_FLAGS = ("model_argument", *EngineConfig.__struct_fields__)
_RUN_FLAGS = (
    *("url", "api_key", "data", "split", "variant", "subjects", "limit", "prompt_template", "max_tokens"),
    *("repeated_images", "concurrency", "output", "retry_failed", "overwrite"),
)
_IMAGE_OPTIONS = ("max_image_edge", "mm_processor_kwargs", "keep_newest_images", "limit_mm_per_prompt")


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add("benchmark", nargs="?", choices=BENCHMARKS, metavar="BENCHMARK", help="mmmu or mmmu-pro")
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

    add = parser.add_argument_group("questions").add_argument
    add("--data", metavar="PATH", help="a folder, file or hub dataset (default: MMMU/MMMU or MMMU/MMMU_Pro)")
    add("--split", choices=SPLIT_SIZES["mmmu"], help="default: validation; mmmu-pro has only test")
    add("--variant", choices=VARIANTS, help="MMMU-Pro's config (default: standard-10)")
    add("--subjects", action="extend", nargs="+", metavar="NAME", help="subjects or disciplines (default: all)")
    add("--limit", type=positive, metavar="N", help="only this many questions, taken from each subject in turn")

    add = parser.add_argument_group("asking").add_argument
    add("--protocol", choices=PROTOCOLS, help="official (default) answers directly; mistral and MMMU-Pro's cot reason")
    add("--prompt-template", type=user_path, metavar="FILE", help="your own prompt, with {question} and {options}")
    add("--max-tokens", type=positive, metavar="N", help="most tokens in a reply (default: the protocol's)")
    add("--repeated-images", choices=("every", "first"), help="send an image at every marker (default), or its first")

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
        raise ConfigError("name a benchmark: vlm eval mmmu, or vlm eval mmmu-pro")
    if args.compare:
        _refuse(args, ("rescore", *_RUN_FLAGS, *_ENGINE_FLAGS), "--compare, which reads saved replies")
        if len(args.compare) != 2:
            raise ConfigError(f"--compare takes two runs, not {len(args.compare)}")
        first, second = (load_run(path, args.benchmark) for path in args.compare)
        result = compare(first, second, args.protocol)
        print(json.dumps(result, indent=2) if args.json else printable(comparison_text(result)))
        return

    seed = getattr(args, "seed", 0)
    if args.rescore:
        _refuse(args, (*_RUN_FLAGS, *_ENGINE_FLAGS), "--rescore, which reads saved replies", allowed=("seed",))
        report = make_report(load_run(args.rescore, args.benchmark), args.protocol, seed)
    else:
        report = _evaluate(args, seed)
    print(json.dumps(report, indent=2) if args.json else printable(report_text(report)))
    if report["failed"] and not args.rescore:
        raise VLMError(
            f"{report['failed']} of {report['total']} questions failed and score wrong; --retry-failed asks them "
            f"again. The first was {report['first_error']}"
        )


def _evaluate(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    from vlm.evals.run import EvalOptions, evaluate

    selection = _selection(args)
    template = read_template(args.prompt_template) if args.prompt_template else None
    options = EvalOptions(args.protocol or "official", template, args.max_tokens, args.repeated_images or "every")
    find_protocol(args.benchmark, options.protocol)
    backend, model_settings = _remote_backend(args) if args.url else _local_backend(args)
    files = find_files(selection, args.data, getattr(args, "download_dir", None), getattr(args, "hf_token", None))
    dataset = Dataset(files, selection)

    folder = args.output or _default_folder(model_settings["model"], selection, options.protocol)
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


def _local_backend(args: argparse.Namespace) -> tuple["TimedBackend", dict[str, Any]]:
    _refuse(args, ("api_key",), "a model in this process; add --url")
    options = engine_options(args)

    from vlm.batch.local import LocalBackend
    from vlm.evals.run import TimedBackend

    engine = {name: value for name, value in options.items() if name not in ("model", "hf_token")}
    images = {name: engine[name] for name in _IMAGE_OPTIONS if name in engine}
    session_settings = {"version": version("vlm-engine"), "engine_options": engine}
    backend = TimedBackend(LocalBackend(**options), session_settings, args.concurrency)
    return backend, {"model": options["model"], "images": images or "the model's defaults"}


def _remote_backend(args: argparse.Namespace) -> tuple["TimedBackend", dict[str, Any]]:
    allowed = ("model", "model_argument", "seed", "download_dir", "hf_token")
    _refuse(args, _ENGINE_FLAGS, "--url; give it to the server", allowed)

    from vlm.batch.remote import RemoteBackend
    from vlm.evals.run import TimedBackend

    remote = RemoteBackend(
        args.url, args.model_argument or getattr(args, "model", None), args.api_key, args.concurrency
    )
    backend = TimedBackend(remote, {"version": version("vlm-engine"), "url": remote.url})
    return backend, {"model": backend.identity()["model"], "images": "sent unchanged; the server sizes them"}


def _default_folder(model: str, selection: Selection, protocol: str) -> Path:
    from vlm.batch.rows import digest_of

    words = [selection.benchmark, selection.variant or selection.split, protocol]
    if subjects := selection.subjects:
        words += subjects if len(subjects) <= 3 else [f"{len(subjects)}-subjects-{digest_of(subjects)[:6]}"]
    return Path("eval-results", re.sub(r"[^\w.-]+", "_", Path(model).name).strip(".") or "model", "-".join(words))


def _refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str, allowed: tuple[str, ...] = ()) -> None:
    """Raise if any of these flags was given."""
    for name in names:
        if name not in allowed and getattr(args, name, None) is not None:
            flag = "MODEL" if name == "model_argument" else f"--{name.replace('_', '-')}"
            raise ConfigError(f"{flag} has no effect with {reason}")
