"""Any command line or config file is either understood or refused with a ConfigError.

python -m fuzz.flags -max_total_time=60
"""

import contextlib
import io
import logging
import sys
import tempfile
from pathlib import Path

import atheris

from vlm.cli import serve
from vlm.cli.engine_flags import engine_options
from vlm.cli.parser import FlagParser
from vlm.errors import ConfigError

PARSER = FlagParser()
serve.add_flags(PARSER)
FLAGS = sorted(set(PARSER._option_string_actions) - {"--config"})
VALUES = [
    "1",
    "-1",
    "1.5G",
    "9" * 5000,
    "nan",
    "1e999",
    "auto",
    "image=5",
    '{"image":{}}',
    '{"a":NaN}',
    "--",
    "[" * 400,
]
FOLDER = tempfile.TemporaryDirectory()


def one_input(data: bytes) -> None:
    source = atheris.FuzzedDataProvider(data)

    def piece() -> str:
        choices = source.PickValueInList([FLAGS, FLAGS, VALUES, ["=", ".", ".image", ": ", "\n", "\n  ", ","], None])
        return source.PickValueInList(choices) if choices else source.ConsumeUnicode(source.ConsumeIntInRange(0, 8))

    words = [
        "".join(piece() for _ in range(source.ConsumeIntInRange(1, 3))) for _ in range(source.ConsumeIntInRange(1, 5))
    ]
    if source.ConsumeBool():
        (file := Path(FOLDER.name, "flags.yaml")).write_bytes(": ".join(words).encode(errors="surrogatepass"))
        words = ["--config", str(file)]
    with contextlib.suppress(ConfigError, SystemExit), contextlib.redirect_stdout(io.StringIO()):
        engine_options(PARSER.parse(["model", *words]))


if __name__ == "__main__":
    logging.disable()
    atheris.instrument_all()  # an editable install's imports get past `instrument_imports`
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
