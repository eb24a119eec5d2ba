"""The process that runs parsers, one call at a time. Its standard input is a socket."""

import io
import resource
import signal
import warnings
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from vlm.errors import RequestError
from vlm.media.parsers.process import IDLE_SECONDS, MAX_MEMORY_BYTES


def _answer(connection: Connection) -> tuple[str, Any]:
    function, is_path, arguments, seconds = msgspec.msgpack.decode(connection.recv_bytes())
    # The caller kills a slow call. Should the caller have died, this signal does, even inside native code.
    signal.alarm(int(seconds) + 2)
    content = connection.recv_bytes()
    module, name = function.split(".")
    try:
        with open(content, "rb") if is_path else io.BytesIO(content) as file:  # noqa: PTH123
            return "done", getattr(import_module(f"vlm.media.parsers.{module}"), name)(file, *arguments)
    except RequestError as error:
        return "refused", str(error)
    except ImportError as error:
        return "missing", str(error)
    except MemoryError:
        return "memory", None
    except Exception:  # decoders raise many types on damaged files
        return "failed", None


if __name__ == "__main__":
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: MAX_MEMORY_BYTES}
    for limit, value in limits.items():
        with suppress(ValueError, OSError):  # already lower, or not offered by this system
            resource.setrlimit(limit, (value, value))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    warnings.simplefilter("ignore")  # nobody sees them, and PYTHONWARNINGS must not make them failures
    caller = Connection(0)
    with suppress(EOFError):
        while caller.poll(IDLE_SECONDS):
            caller.send_bytes(msgspec.msgpack.encode(_answer(caller)))
            signal.alarm(0)
