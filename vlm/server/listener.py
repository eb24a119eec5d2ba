"""The listening socket and its TLS context. Both are made before the model loads, so that mistakes show at once."""

import socket
import ssl
from pathlib import Path

from vlm.errors import ConfigError
from vlm.user_files import user_path


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Connections wait in its backlog until the server accepts them."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host}:{port}: {cause}; choose another --port or --host") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the ACK of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def tls_context(
    certfile: str | None, keyfile: str | None, ca_certs: str | None, cert_reqs: int, ciphers: str | None
) -> ssl.SSLContext | None:
    """The context for the `--ssl-*` flags, or None for plain HTTP."""
    if certfile is None:
        others = {"keyfile": keyfile, "ca-certs": ca_certs, "cert-reqs": cert_reqs or None, "ciphers": ciphers}
        for name, value in others.items():
            if value is not None:
                raise ConfigError(f"--ssl-{name} needs --ssl-certfile")
        return None
    if (ca_certs is not None) != bool(cert_reqs):
        raise ConfigError("to check clients' certificates, give both --ssl-ca-certs and --ssl-cert-reqs 1 or 2")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    _load_certificate(context, certfile, keyfile)
    if ca_certs is not None:
        try:
            context.load_verify_locations(_readable(ca_certs, "--ssl-ca-certs"))
        except ssl.SSLError:
            raise ConfigError(f"--ssl-ca-certs: {ca_certs} holds no PEM certificate") from None
        context.verify_mode = ssl.VerifyMode(cert_reqs)
    if ciphers is not None:
        try:
            context.set_ciphers(ciphers)
        except ssl.SSLError:
            raise ConfigError(f"--ssl-ciphers: {ciphers!r} names no cipher") from None
    return context


def _load_certificate(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    key_source = f"--ssl-certfile {certfile}" if keyfile is None else f"--ssl-keyfile {keyfile}"

    def no_password() -> str:  # or OpenSSL would wait at the terminal
        raise ConfigError(f"the key in {key_source} is encrypted; give one without a password")

    key = None if keyfile is None else _readable(keyfile, "--ssl-keyfile")
    try:
        context.load_cert_chain(_readable(certfile, "--ssl-certfile"), key, no_password)
    except ssl.SSLError as error:
        cause = f" ({error.reason})" if error.reason else ""
        raise ConfigError(
            f"--ssl-certfile {certfile} must hold a PEM certificate, and {key_source} its private key{cause}"
        ) from None


def _readable(name: str, flag: str) -> Path:
    path = user_path(name)
    try:
        path.open("rb").close()
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {name}: {error.strerror}") from None
    return path
