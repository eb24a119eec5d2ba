"""`vlm verify MODEL [--image FILE] [--video FILE] [--reference MODEL]`"""

import argparse
import json

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.cli.terminal import printable
from vlm.config import EngineConfig
from vlm.errors import ConfigError, VLMError
from vlm.media.attachments import read_picture
from vlm.user_files import user_path


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add("--image", metavar="FILE", help="the picture to ask about (default: a generated one)")
    add("--video", metavar="FILE", help="the video to ask about, if the model takes any (default: a generated one)")
    add("--reference", metavar="MODEL", help="the copy that transformers loads (default: MODEL)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = EngineConfig.from_options(**engine_options(args))
    if config.load_format == "dummy":
        raise ConfigError("--load-format dummy makes weights up, so there is nothing to verify")
    picture = None if args.image is None else read_picture(args.image)
    video = None if args.video is None else user_path(args.video)
    if video and not video.is_file():
        raise ConfigError(f"the video {args.video!r} is not a file")

    from vlm.verify.stages import verify  # torch takes seconds, so the flags are checked first

    report = verify(config, picture, args.reference, video)
    print(json.dumps(report.as_json(), indent=2) if args.json else printable(report.text()))
    if report.first_difference:
        raise VLMError(f"the first stage that differs is: {report.first_difference}")
