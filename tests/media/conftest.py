import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig
from vlm.media import fetch
from vlm.models import image_geometry, resolve_model
from vlm.prompt import ChatInput, ContextLimit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with suppress(OSError):
            self.server.routes[self.path.partition("?")[0]](self)

    def answer(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes, self.requests, self.connections = {}, [], 0
        self.released = threading.Event()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def url(self, route, host="127.0.0.1", scheme="http"):
        path = f"/{len(self.routes)}"
        self.routes[path] = route if callable(route) else lambda handler: handler.answer(route)
        return f"{scheme}://{host}:{self.server_port}{path}"


@pytest.fixture
def lookups(monkeypatch):
    """Every name is loopback, and no resolver is asked."""
    asked = []
    monkeypatch.setattr(fetch, "_look_up", lambda host: asked.append(host) or ["127.0.0.1"])
    monkeypatch.setattr(socket, "getfqdn", lambda name: name)
    return asked


@pytest.fixture
def new_site(lookups):
    sites = []

    def start(tls=None):
        sites.append(site := Site())
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        return site

    yield start
    for site in sites:
        site.released.set()
        site.shutdown()
        site.server_close()


@pytest.fixture
def site(new_site):
    return new_site()


@pytest.fixture(scope="session")
def tokenizing(tiny_pixtral):
    """Gives a function from image parts, or their URLs, to a tokenized prompt."""

    def make(model=tiny_pixtral, **options):
        config = EngineConfig.from_options(model=model, **options)
        spec = resolve_model(config)
        builder = PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))

        def tokenize(*images, settings=None):
            parts = [{"type": "image_url", "image_url": image} for image in images]
            rendered = builder.render(ChatInput([{"role": "user", "content": parts}], mm_processor_kwargs=settings))
            with builder.load_images(rendered) as loading:
                return builder.tokenize(rendered, ContextLimit(8192), loading)

        tokenize.builder = builder
        return tokenize

    return make
