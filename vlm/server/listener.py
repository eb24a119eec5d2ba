"""The TLS flags as a context, made before the model loads so that a bad file is reported at once."""

import ssl
from pathlib import Path

from vlm.errors import ConfigError
from vlm.user_files import user_path


def tls_context(
    certfile: str | None, keyfile: str | None, ca_certs: str | None, cert_reqs: int, ciphers: str | None
) -> ssl.SSLContext | None:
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
    _load_identity(context, certfile, keyfile)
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


def _load_identity(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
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
