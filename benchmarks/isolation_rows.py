"""The requests of `benchmarks.isolation`. A row builds its input, and returns the function that sends it."""

import base64
import io
import json
import os
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROW_SECONDS = 70
OPEN_REQUESTS = 16  # what the main server's queue holds

Outcome = tuple[str, bool]  # what happened, and whether it is right
Send = Callable[[], Outcome]


@dataclass(frozen=True)
class Target:
    port: int
    pid: int

    def open(self, body: bytes, path: str = CHAT, length: int | None = None) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=ROW_SECONDS)
        headers = {"Content-Type": "application/json", "Content-Length": str(length or len(body))}
        with suppress(BrokenPipeError, ConnectionResetError):  # refused before it was all sent
            connection.request("POST", path, body, headers)
        return connection

    def post(self, body: bytes, path: str = CHAT) -> int:
        """The status. The reply is not parsed, which would hold up this process's polite client."""
        with closing(self.open(body, path)) as connection:
            reply = connection.getresponse()
            while reply.read(2**20):
                pass
            return reply.status

    def get(self, path: str) -> str:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=ROW_SECONDS)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def http_cpu_seconds(self) -> float:
        ticks = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def chat(*urls: str, **fields: Any) -> bytes:
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "Hi"}]
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields).encode()


def flat_image(size: tuple[int, int], mode: str = "RGB", kind: str = "PNG") -> bytes:
    """Of a new colour, so that no cache has it."""
    encoded = io.BytesIO()
    Image.new(mode, size, tuple(os.urandom(len(mode)))).save(encoded, kind)
    return encoded.getvalue()


def data_urls(image: bytes, count: int = 1) -> list[str]:
    """Decoders ignore the bytes after an image's end, and the cache does not."""
    return ["data:image/png;base64," + base64.b64encode(image + os.urandom(8)).decode() for _ in range(count)]


def small_image() -> bytes:
    return chat(*data_urls(flat_image((16, 16))))


def tally(statuses: Iterable[int]) -> str:
    return ", ".join(f"{count} x {status}" for status, count in sorted(Counter(statuses).items()))


def one_request(target: Target, body: bytes, *right: int, path: str = CHAT) -> Send:
    def send() -> Outcome:
        began = time.monotonic()
        status = target.post(body, path)
        return f"{status} in {time.monotonic() - began:.2f} s", status in right

    return send


def long_text(target: Target) -> Send:
    body = json.dumps({"prompt": "The quick brown fox jumps over the dog. " * 500_000}).encode()
    return one_request(target, body, 400, path="/tokenize")


def abandoned_images(target: Target) -> Send:
    image = flat_image((8000, 6000))
    bodies, small = [chat(*data_urls(image, 100)) for _ in range(2)], one_request(target, small_image(), 200)

    def send() -> Outcome:
        with ThreadPoolExecutor() as threads:
            connections = list(threads.map(target.open, bodies))
            time.sleep(1)
            beside = threads.submit(small)
            time.sleep(1)
            for connection in connections:
                connection.close()
        time.sleep(2)  # for the images that were being decoded
        before = target.http_cpu_seconds()
        time.sleep(1)
        busy = target.http_cpu_seconds() - before
        text, right = beside.result()
        return f"a 16x16 image: {text}; HTTP process then {busy:.0%} busy", right and busy < 0.5

    return send


def many_logprobs(target: Target) -> Send:
    return one_request(target, chat(n=128, logprobs=True, top_logprobs=20, max_tokens=1000, ignore_eos=True), 200, 400)


def many_stop_ids(target: Target) -> Send:
    return one_request(target, chat(stop_token_ids=[7] * 4_000_000), 400, 413)


def empty_lists(target: Target) -> Send:
    return one_request(target, chat(ignored=[[]] * 2_000_000), 200, 400, 413)


def many_items(target: Target) -> Send:
    parts = [{"type": "input_text", "text": "a"}] * 3
    body = json.dumps({"input": [{"role": "user", "content": parts}] * 8192}).encode()
    return one_request(target, body, 400, path=RESPONSES)


def huge_signature(target: Target) -> Send:
    thinking = {"type": "thinking", "thinking": "", "signature": "vlm1:" + "YWFh" * 10_000_000}
    turns = [{"role": "assistant", "content": [thinking]}, {"role": "user", "content": "Hi"}]
    return one_request(target, json.dumps({"messages": turns, "max_tokens": 1}).encode(), 400, path=MESSAGES)


def stalled_uploads(target: Target) -> Send:
    def send() -> Outcome:
        began = time.monotonic()
        with ExitStack() as stack:
            uploads = [stack.enter_context(closing(target.open(b"{", length=1000))) for _ in range(OPEN_REQUESTS)]
            statuses = [upload.getresponse().status for upload in uploads]
            seconds, after = time.monotonic() - began, target.post(chat())
        return f"{tally(statuses)} in {seconds:.0f} s; then {after}", 408 in statuses and after == 200

    return send


def unread_stream(target: Target) -> Send:
    body = chat(n=128, logprobs=True, top_logprobs=20, max_tokens=2000, ignore_eos=True, stream=True)

    def send() -> Outcome:
        with closing(target.open(body)) as connection:
            # Closing then resets the connection, as when a client is killed.
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with connection.getresponse() as reply:
                time.sleep(15)
        return f"{reply.status}, unread for 15 s", reply.status == 200

    return send


def huge_images(target: Target) -> Send:
    return one_request(target, chat(*data_urls(flat_image((8900, 8900), "RGBA"), 3)), 200)


def phone_photo(target: Target) -> Send:
    return one_request(target, chat(*data_urls(flat_image((4032, 3024), kind="JPEG"))), 200, 400)


def urgent_request(target: Target) -> Send:
    def send() -> Outcome:
        began = time.monotonic()
        status = target.post(chat(priority=-5))
        seconds = time.monotonic() - began
        return f"{status} in {seconds:.2f} s", status == 200 and seconds < 1

    return send


def fetched_bytes(target: Target) -> Send:
    """Six requests fetch 215 MB each from a server of our own, and hold it while their last image is late."""
    large, small = flat_image((3200, 3200), kind="BMP"), flat_image((16, 16))

    class Images(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_late = self.path.endswith("/7")
            time.sleep(4 * is_late)
            with suppress(OSError):
                self.send_response(200)
                self.send_header("Content-Length", str(len(image := small if is_late else large)))
                self.end_headers()
                self.wfile.write(image)

        def log_message(self, *_: object) -> None:
            pass

    class Host(ThreadingHTTPServer):
        request_queue_size = 64

    def send() -> Outcome:
        with Host(("127.0.0.1", 0), Images) as host, ThreadPoolExecutor(6) as threads:
            threading.Thread(target=host.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{host.server_port}"
            bodies = [chat(*(f"{url}/{request}/{image}" for image in range(8))) for request in range(6)]
            try:
                statuses = list(threads.map(target.post, bodies))
            finally:
                host.shutdown()
        return tally(statuses), 200 in statuses and set(statuses) <= {200, 429}

    return send


def large_bodies(target: Target) -> Send:
    bodies = [chat(*data_urls(flat_image((3200, 3200), kind="BMP"), 2)) for _ in range(4)]

    def send() -> Outcome:
        with ThreadPoolExecutor(len(bodies)) as threads:
            statuses = list(threads.map(target.post, bodies))
        return tally(statuses), 200 in statuses and set(statuses) <= {200, 429}

    return send


class Row(NamedTuple):
    title: str
    server: str
    prepare: Callable[[Target], Send]
    # An ordinary request whose steps are as long as the row's should be. With none, a step decodes one token.
    ordinary: Callable[[], bytes] | None = None


def many_choices() -> bytes:
    return chat(n=128, max_tokens=8, ignore_eos=True)


ROWS = {
    "tokenize": Row("`/tokenize` with 20 MB of text", "main", long_text),
    "stop-ids": Row("4 million `stop_token_ids`", "main", many_stop_ids),
    "lists": Row("8 MB of empty lists in an ignored field", "main", empty_lists),
    "items": Row("A Responses request of 8,192 items with three parts each", "main", many_items),
    "signature": Row("A Messages request with 40 MB of reasoning in a signature", "main", huge_signature),
    "abandoned": Row("2 x 100 PNGs of 48 megapixels, abandoned after 2 s", "main", abandoned_images, small_image),
    "huge-images": Row("Three RGBA PNGs of 79 megapixels", "main", huge_images, small_image),
    "uploads": Row("Stalled uploads that fill the queue", "main", stalled_uploads),
    "logprobs": Row("`n=128`, 20 logprobs, 1,000 tokens, not streamed", "tiny", many_logprobs, many_choices),
    "unread": Row("A stream that is never read", "tiny", unread_stream, many_choices),
    "fetched": Row("1.3 GB of images from URLs", "tiny", fetched_bytes, small_image),
    "bodies": Row("Four bodies of 82 MB of data URLs", "tiny", large_bodies, small_image),
    "priority": Row("`priority=-5` while the only row is held", "tiny, one row", urgent_request),
    "photo": Row("A 4032x3024 photo, with `--rank-timeout 5`", "tiny Qwen3-VL", phone_photo),
}
