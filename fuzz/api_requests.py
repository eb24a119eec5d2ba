"""Fuzzes chat, Responses and Messages requests: `python -m fuzz.api_requests -max_total_time=60`.

A body either becomes a prompt, or is refused by one of its own fields. Nothing is looked up, dialled or opened.
"""

import inspect
import sys
import tempfile
from pathlib import Path

import atheris

from tests.apis.mutants import builder_of, is_accepted, mutant
from tests.apis.wire import TOOLS
from tests.support.scripted import save_scripted

FOLDER = tempfile.TemporaryDirectory()
BUILDER = builder_of(save_scripted(Path(FOLDER.name)))


def one_input(data: bytes) -> None:
    choose = atheris.FuzzedDataProvider(data).PickValueInList
    path = choose(list(TOOLS))
    is_accepted(BUILDER, path, mutant(path, choose))


def instrument(prefixes: tuple[str, ...]) -> None:
    """`instrument_all` would spend minutes on torch and transformers, which only save the checkpoint."""
    for module in [module for name, module in sys.modules.items() if name.startswith(prefixes)]:
        for holder in (module, *(kind for _, kind in inspect.getmembers(module, inspect.isclass))):
            for function in filter(inspect.isfunction, vars(holder).values()):
                if function.__module__ == module.__name__:
                    atheris.instrument_func(function)


if __name__ == "__main__":
    instrument(("vlm.protocol", "vlm.chat"))
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
