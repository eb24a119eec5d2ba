"""The flags of a batch job over a folder of images or a table."""

import argparse
from pathlib import Path
from typing import Any

from vlm.batch.tables.folder import FILE_TYPES
from vlm.cli.parser import FlagParser
from vlm.cli.sampling_flags import add_sampling_flags, sampling_options
from vlm.errors import ConfigError

_OPTIONS = ("prompt", "schema", "system_prompt", "image_columns", "id_column", "delimiter", "encoding")


def add_table_flags(group: argparse._ActionsContainer, max_tokens_default: str = "all that fit") -> None:
    add = group.add_argument
    add("--prompt", metavar="TEXT", help="what to ask of each row; {name} is a column, and {{ and }} are braces")
    add("--prompt-file", metavar="FILE", help="read the prompt from a file")
    add("--system-prompt", metavar="TEXT", help="a system message; it may name columns too")
    add("--schema", metavar="FILE|JSON", help="a JSON schema for the reply; its fields become columns")
    add_sampling_flags(group, max_tokens_default)
    add(
        "--image-column",
        action="append",
        dest="image_columns",
        metavar="NAME",
        help="a column that holds images; may be repeated (default: detected)",
    )
    add("--no-images", action="store_true", help="the table has no images, whatever its cells look like")
    add("--id-column", metavar="NAME", help="the column that names each row (default: id or custom_id, if present)")
    add("--delimiter", metavar="CHAR", help="what separates the cells of the input, or 'tab' (default: detected)")
    add("--encoding", metavar="NAME", help="the encoding of the input, such as shift_jis (default: detected)")


def add_page_flags(parser: FlagParser) -> None:
    add = parser.add_argument_group("PDFs and videos", "each page of a PDF or a TIFF is a row").add_argument
    add("--pages", metavar="LIST", help="the pages to read of each file, such as 1-3,7 or 5- (default: all)")
    add(
        "--file-types",
        nargs="+",
        choices=FILE_TYPES,
        help="which of a folder's files are rows (default: its images, or if it has none, its PDFs and videos)",
    )


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `table_source`. Only what was given is there, so that a JSONL job can refuse them all."""
    options = _given(args, _OPTIONS)
    if args.prompt_file is not None:
        if args.prompt is not None:
            raise ConfigError("give --prompt or --prompt-file, not both")
        options["prompt"] = Path(args.prompt_file)
    if args.no_images:
        if args.image_columns:
            raise ConfigError("give --image-column or --no-images, not both")
        options["image_columns"] = []
    if sampling := sampling_options(args):
        options["sampling_params"] = sampling
    return options


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}
