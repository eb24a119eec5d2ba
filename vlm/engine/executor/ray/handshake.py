"""Where a rank on Ray waits for its driver, and how the two prove themselves to each other."""

import contextlib
import hmac
import socket

import msgspec

from vlm.errors import EngineError

_CONNECT_SECONDS = 10
_TOKEN_SECONDS = 5
_ANSWER_SECONDS = 300  # a rank answers once it has imported torch, perhaps from a slow network disk


class Post(msgspec.Struct):
    host: str
    port: int
    driver_token: bytes
    rank_token: bytes
    rendezvous: str  # where this rank offers to meet the others; a replica takes its first rank's
    local_ranks: int


class Refusal(msgspec.Struct):
    message: str
    is_config_error: bool


Posts = list[list[Post]]  # by replica, then by rank


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def admit(listener: socket.socket, post: Post) -> socket.socket:
    """The first connection that brings the driver's token."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_TOKEN_SECONDS)
        with contextlib.suppress(OSError):
            if _brings(connection, post.driver_token):
                connection.sendall(post.rank_token)
                return _tuned(connection)
        connection.close()


def call(post: Post, name: str) -> socket.socket:
    try:
        with socket.create_connection((post.host, post.port), _CONNECT_SECONDS) as connection:
            connection.settimeout(_ANSWER_SECONDS)
            connection.sendall(post.driver_token)
            if not _brings(connection, post.rank_token):
                raise ConnectionError("it did not answer with its token")
            return _tuned(connection.dup())
    except OSError as error:
        raise EngineError(f"cannot reach {name}, port {post.port}: {error}") from None


def _brings(connection: socket.socket, token: bytes) -> bool:
    received = b""
    while len(received) < len(token) and (part := connection.recv(len(token) - len(received))):
        received += part
    return hmac.compare_digest(received, token)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a step is two small messages in a row
    return connection
