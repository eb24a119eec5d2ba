"""`vlm serve MODEL`"""

import argparse
import json
import os
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from itertools import chain

from vlm.cli.engine_flags import add_engine_flags, engine_options
from vlm.cli.parser import FlagParser
from vlm.engine.host import release_loading_scratch
from vlm.errors import ConfigError
from vlm.server.listener import listen, tls_context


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
    _add_access_flags(parser)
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


def run(args: argparse.Namespace) -> None:
    options = engine_options(args)
    api_keys = _api_keys(args)
    tls = tls_context(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs, args.ssl_cert_reqs, args.ssl_ciphers)
    # While the model loads there is nothing to drain. Leave through the `with` blocks, which end the engine.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(args.host, args.port) as listener:
        from vlm.sdk.serving import ServingLLM

        with ServingLLM(**options, while_loading=_while_loading) as llm:
            from vlm.server.app import ServerOptions, create_app
            from vlm.server.lifecycle import serve

            server_options = ServerOptions(
                api_keys=api_keys,
                allowed_origins=list(chain(*args.allowed_origins)),
                allowed_methods=[method.upper() for method in chain(*args.allowed_methods)],
                allowed_headers=list(chain(*args.allowed_headers)),
                allow_credentials=args.allow_credentials,
                max_open_requests=llm.max_running + args.max_queued_requests,
            )
            app = create_app(llm, args.served_model_name or [options["model"]], options["model"], server_options)
            serve(app, listener, llm, args.shutdown_timeout, tls)


def _while_loading() -> None:
    """The HTTP process's own start-up work, done here so that it delays neither the engine nor the first reply."""
    for module in ("vlm.server.app", "vlm.server.lifecycle"):
        import_module(module)
    release_loading_scratch()  # what parsing the tokenizer's files has freed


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


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
