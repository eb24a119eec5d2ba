"""`vlm serve MODEL`"""

import argparse
import gc
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain
from typing import TypeVar

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.config import EngineConfig
from vlm.errors import ConfigError
from vlm.media.memory import keep_little_freed_memory, return_freed_memory
from vlm.server.listener import listen, tls_context
from vlm.server.logs import server_logging
from vlm.server.options import ServerOptions
from vlm.server.thread import ServerThread

T = TypeVar("T")

_LEVELS = {name.lower(): level for name, level in logging.getLevelNamesMapping().items() if level} | {"trace": 5}


def add_flags(parser: FlagParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 is all of them (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes any free port (default: 8000)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what requests call the model (default: MODEL)")
    add(
        "--shutdown-timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long open requests may take to finish after SIGTERM (default: 30)",
    )
    add(
        "--max-queued-requests",
        type=_count,
        default=1024,
        metavar="N",
        help="how many requests may be open beyond --max-num-seqs; more get a 429 (default: 1024)",
    )
    add(
        "--max-stored-responses",
        type=_count,
        default=10_000,
        metavar="N",
        help="how many responses are kept for previous_response_id; 0 keeps none (default: 10000)",
    )
    add(
        "--client-timeout",
        type=_positive_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long a client may stall in sending its request or in reading the reply (default: 30)",
    )
    add("--root-path", type=_root_path, default="", metavar="PATH", help="the prefix that a proxy serves this under")
    _add_access_flags(parser)
    _add_logging_flags(parser)
    add_engine_flags(parser)


def _add_access_flags(parser: FlagParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--api-key", nargs="+", metavar="KEY", help="bearer tokens to accept (default: $VLLM_API_KEY, else no check)")
    add("--allowed-origins", nargs="+", type=_origins, default=[], metavar="LIST", help="for CORS (default: none)")
    add(
        "--allowed-methods",
        nargs="+",
        type=_strings,
        default=[["*"]],
        metavar="LIST",
        help="for CORS (default: all)",
    )
    add(
        "--allowed-headers",
        nargs="+",
        type=_strings,
        default=[["*"]],
        metavar="LIST",
        help="for CORS (default: all)",
    )
    add("--allow-credentials", action=argparse.BooleanOptionalAction, default=False, help="for CORS (default: off)")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--ssl-keyfile", metavar="FILE", help="its private key, if that is in another file")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities that sign clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), default=0, help="clients' certificates: 1 optional, 2 required")
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's cipher list, for TLS 1.2")
    parser.refusals["--enable-ssl-refresh"] = "restart the server to load a new certificate"
    parser.refusals["--ssl-.*"] = "the TLS flags are --ssl-certfile, -keyfile, -ca-certs, -cert-reqs and -ciphers"


def _add_logging_flags(parser: FlagParser) -> None:
    add = parser.add_argument_group("logging").add_argument
    switch = partial(add, action=argparse.BooleanOptionalAction)
    add(
        "--log-level",
        type=_level,
        metavar="LEVEL",
        help="debug, info, warning, error or critical (default: $VLLM_LOGGING_LEVEL, else info)",
    )
    add("--log-format", choices=("text", "json"), default="text", help="json is an object a line (default: text)")
    add("--uvicorn-log-level", dest="web_level", type=_level, metavar="LEVEL", help="for uvicorn and the access log")
    switch("--disable-uvicorn-access-log", dest="no_access_log", help="log no line for each request")
    switch("--disable-log-requests", dest="no_request_log", help="the same")
    switch("--enable-log-requests", dest="log_arrivals", help="also log each request as it arrives")
    add(
        "--disable-access-log-for-endpoints",
        dest="unlogged_routes",
        default="",
        metavar="LIST",
        help="routes to leave out of the access log, such as /live,/ready,/metrics",
    )
    switch("--disable-log-stats", dest="no_stats_log", help="log no periodic line of throughput, queue and cache use")
    add("--max-log-len", type=_count, metavar="N", help="has no effect, since no prompt is logged")


def run(args: argparse.Namespace) -> None:
    level = args.log_level or _from_environment("VLLM_LOGGING_LEVEL", _level, logging.INFO)
    with server_logging(level, args.web_level, as_json=args.log_format == "json"):
        _serve(args)


def _serve(args: argparse.Namespace) -> None:
    options = engine_options(args)
    config = EngineConfig.from_options(**options)
    names, server_options = config.served_names(args.served_model_name or ()), _server_options(args)
    # While the model loads there is nothing to drain. Leave through the `with` blocks, which end the engine.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(args.host, args.port) as listener:
        from vlm.sdk.serving import ServingLLM

        with (
            ServerThread(listener, server_options) as http,
            ServingLLM(**options, while_loading=partial(_while_loading, http)) as llm,
        ):
            from vlm.server.app import create_app

            root = config.lora_module.path if config.lora_module else config.model
            app = create_app(llm, names, root, server_options, http.server().registry)
            gc.freeze()  # a full collection holds the event loop, so it should not walk all that the start has made
            # A GPU's host with memory to spare reuses it: page faults are a third of a large JPEG's decoding.
            if llm.image_allowance < 2**29:
                keep_little_freed_memory()
            http.serve(app, llm)


def _while_loading(http: ServerThread) -> None:
    """The HTTP process's own start-up work, done here so that it delays neither the engine nor the first reply."""
    http.server()  # two threads must not import the same packages at once
    import_module("vlm.server.app")
    return_freed_memory()  # what parsing the tokenizer's files has freed


def _server_options(args: argparse.Namespace) -> ServerOptions:
    stats_interval = _from_environment("VLLM_LOG_STATS_INTERVAL", _positive_seconds, 10.0)
    return ServerOptions(
        api_keys=_api_keys(args),
        allowed_origins=list(chain(*args.allowed_origins)),
        allowed_methods=[method.upper() for method in chain(*args.allowed_methods)],
        allowed_headers=list(chain(*args.allowed_headers)),
        allow_credentials=args.allow_credentials,
        tls=tls_context(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs, args.ssl_cert_reqs, args.ssl_ciphers),
        root_path=args.root_path,
        max_queued_requests=args.max_queued_requests,
        max_stored_responses=args.max_stored_responses,
        client_timeout=args.client_timeout,
        shutdown_timeout=args.shutdown_timeout,
        access_log=not (args.no_access_log or args.no_request_log or args.log_arrivals is False),
        log_arrivals=bool(args.log_arrivals),
        unlogged_routes={route.strip() for route in args.unlogged_routes.split(",")},
        stats_interval=None if args.no_stats_log else stats_interval,
    )


def _from_environment(name: str, parse: Callable[[str], T], default: T) -> T:
    try:
        return parse(text) if (text := os.environ.get(name)) else default
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"{name}: {error}") from None


def _api_keys(args: argparse.Namespace) -> list[str]:
    keys = args.api_key or ([key] if (key := os.environ.get("VLLM_API_KEY")) else [])
    # An unset shell variable must not leave the server open to the empty key.
    if not all(key.strip() and key.isascii() and key.strip().isprintable() for key in keys):
        raise ConfigError(f"{'--api-key' if args.api_key else 'VLLM_API_KEY'} must be printable ASCII, and not empty")
    return [key.strip() for key in keys]


def _strings(text: str) -> list[str]:
    """vLLM's JSON list, or one bare word."""
    with suppress(ValueError, RecursionError):
        words = json.loads(text) if text.lstrip().startswith("[") else [text]
        if all(isinstance(word, str) and word.isascii() for word in words):
            return words
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list of ASCII strings")


def _origins(text: str) -> list[str]:
    """Origins in the form that browsers send: lower case, with no trailing slash."""
    origins = [word.lower().removesuffix("/") for word in _strings(text)]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s,]+", origin):
            raise argparse.ArgumentTypeError(f"{origin!r} is not * or an origin such as https://app.example.com")
    return origins


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")


def _positive_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, and at most 86400")


def _level(text: str) -> int:
    if level := _LEVELS.get(text.strip().lower()):
        return level
    raise argparse.ArgumentTypeError(f"{text!r} is not one of debug, info, warning, error, critical")


def _root_path(text: str) -> str:
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w.~:@+=,-]+)*", path, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a plain path, such as /models/pixtral")
    return path


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
