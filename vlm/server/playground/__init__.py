"""The playground: a static page that talks to the chat route."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

_FILES = {
    "/": ("playground.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/playground.js": ("playground.js", "text/javascript"),
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Makes innerHTML and the like throw, so that model output cannot become markup by mistake.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# These must be served without an API key, since the page is where the key is typed.
PLAYGROUND_PATHS = frozenset(_FILES)


def add_playground(app: FastAPI) -> None:
    for path, (name, media_type) in _FILES.items():
        _add_file(app, path, files(__name__).joinpath(name).read_bytes(), media_type)


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    async def serve(request: Request) -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    app.add_route(path, serve, methods=["GET"])
