"""`vlm run-batch -i IN -o OUT --model M`"""

import argparse
import signal
import sys

from vlm.batch.api import run_batch
from vlm.batch.summary import BatchSummary
from vlm.cli import values
from vlm.cli.engine_flags import add_engine_flags, given_options
from vlm.cli.parser import FlagParser
from vlm.cli.table_flags import add_page_flags, add_table_flags, table_options
from vlm.errors import ConfigError, VLMError, counted

_JOB_OPTIONS = ("url", "api_key", "concurrency", "served_model_name", "retry_failed", "overwrite", "progress")


def add_flags(parser: FlagParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("-i", "--input-file", metavar="IN", help="OpenAI batch JSONL, a folder, a PDF, CSV or Parquet; also a URL or -")
    add("-o", "--output-file", metavar="OUT", help="the finished file; results collect in OUT.journal meanwhile")
    add("--retry-failed", action=switch, default=False, help="redo the rows that ended in an error")
    add("--overwrite", action=switch, default=False, help="discard OUT and its journal, and start again")
    add("--served-model-name", nargs="+", metavar="NAME", help="what rows may call the model, besides MODEL")
    add("--progress", action=switch, default=True, help="show rate and time left")
    add = parser.add_argument_group("a running server, in place of an engine").add_argument
    add("--url", help="send the rows to this OpenAI-compatible server, at low priority")
    add("--api-key", metavar="KEY", help="a bearer token (default: $VLLM_API_KEY, then $OPENAI_API_KEY)")
    add("--concurrency", type=values.positive, metavar="N", help="rows to keep in flight")
    add_table_flags(parser.add_argument_group("folders and tables", "for a folder, a PDF, CSV or Parquet"))
    add_page_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    # Not left to argparse, which would not see those in a config file.
    if not args.input_file or not args.output_file:
        raise ConfigError("name the input with -i and the output with -o")
    options = given_options(args) | {name: getattr(args, name) for name in (*_JOB_OPTIONS, "pages", "file_types")}
    # SIGTERM raises SystemExit, so that the `with` blocks shut the engine down.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        summary = run_batch(args.input_file, args.output_file, **options, **table_options(args))
    except (KeyboardInterrupt, SystemExit):
        caveat = " If any row finished, leave out --overwrite." if args.overwrite else ""
        print(f"Stopped. Finished rows are kept; run the same command to go on.{caveat}", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print(*_report(summary), sep="\n")
    if 0 < summary.failed == summary.total:
        raise VLMError(f"every row failed; {summary.output} says why")


def _report(summary: BatchSummary) -> list[str]:
    total = counted(summary.total, "row")
    lines = [f"{summary.output}: {total}, {summary.failed:,} failed, {summary.cut_off:,} cut off"]
    if summary.answered and summary.seconds:
        rows, tokens = summary.answered / summary.seconds, summary.completion_tokens / summary.seconds
        rates = f"{rows:,.2f} rows/s, {tokens:,.1f} output tokens/s"
        lines.append(f"This run did {counted(summary.answered, 'row')} in {summary.seconds:,.1f} s: {rates}.")
    else:
        lines.append("There was nothing left to do." if summary.total else "The input has no rows.")
    if summary.skipped:
        lines.append(f"Left out: {counted(summary.skipped, 'file')} of other types.")
    if summary.removed:
        lines.append(f"The journal keeps the results of {counted(summary.removed, 'row')} that left the input.")
    if summary.failed:
        lines.append("A failed row is redone when it is edited, or with --retry-failed.")
    return lines
