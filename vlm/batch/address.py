"""Where an OpenAI-compatible server is, and its key."""

import os
import re

import httpx

from vlm.errors import ConfigError


class Address:
    """`url` may end in /v1 or not. The key defaults to $VLLM_API_KEY, then $OPENAI_API_KEY."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        base = _base_url(url)
        self.url = str(base.copy_with(query=None))  # safe to show: a query may hold a secret
        self.query = f"?{base.query.decode()}" if base.query else ""
        self.key = _key_for(base.host, api_key)
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}


def _base_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    bad_port = parsed.port is not None and not 0 < parsed.port < 2**16
    if parsed.scheme not in ("http", "https") or not parsed.host or bad_port:
        raise ConfigError("url must be a server's http or https address, such as http://localhost:8000")
    if parsed.userinfo:
        raise ConfigError("url must not hold a user name or password; set VLLM_API_KEY or OPENAI_API_KEY instead")
    path = parsed.path.rstrip("/")
    base = re.sub(r"(/chat)?/completions$", "", path)
    if base == path and not re.search(r"/v\d\w*(/|$)", path):
        base += "/v1"
    return parsed.copy_with(path=base, fragment=None)


def _key_for(host: str, given: str | None) -> str:
    own_key = None if host == "api.openai.com" else os.environ.get("VLLM_API_KEY")
    key = (given or own_key or os.environ.get("OPENAI_API_KEY") or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key must be printable ASCII")
    return key
