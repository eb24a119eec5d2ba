"""The TCP connection between a driver and a rank on Ray, which each side authenticates with a token."""

import contextlib
import hmac
import socket

import msgspec

from vlm.errors import EngineError

_CONNECT_SECONDS = 10
_TOKEN_SECONDS = 5
_ANSWER_SECONDS = 300  # a rank answers once it has imported torch, perhaps from a slow network disk


class RankEndpoint(msgspec.Struct):
    """Where a rank listens for its driver."""

    host: str
    port: int
    driver_token: bytes
    rank_token: bytes
    rendezvous: str  # for torch.distributed; a replica uses its first rank's
    local_ranks: int  # how many ranks share the host


Endpoints = list[list[RankEndpoint]]  # by replica, then by rank


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def accept_driver(listener: socket.socket, endpoint: RankEndpoint) -> socket.socket:
    """Return the first connection that sends the driver's token."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_TOKEN_SECONDS)
        with contextlib.suppress(OSError):
            if _receive_token(connection, endpoint.driver_token):
                connection.sendall(endpoint.rank_token)
                return _configure(connection)
        connection.close()


def connect_to_rank(endpoint: RankEndpoint, name: str) -> socket.socket:
    try:
        with socket.create_connection((endpoint.host, endpoint.port), _CONNECT_SECONDS) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.sendall(endpoint.driver_token)
            if not _receive_token(connection, endpoint.rank_token):
                raise ConnectionError("it did not answer with its token")
            return _configure(connection.dup())
    except OSError as error:
        raise EngineError(f"cannot reach {name}, port {endpoint.port}: {error}") from None


def _receive_token(connection: socket.socket, expected: bytes) -> bool:
    """Read a token. False if it is not the expected one."""
    received = b""
    while len(received) < len(expected) and (part := connection.recv(len(expected) - len(received))):
        received += part
    return hmac.compare_digest(received, expected)


def _configure(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a step is two small messages in a row
    return connection
