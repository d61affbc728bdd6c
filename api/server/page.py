"""Serves the page's files. They hold nothing of the server's, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # The browser then refuses to parse any string as markup.
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> list[Route]:
    routes = []
    for file in files("api.page").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            response: ASGIApp = Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
            routes.append(Route(path, response, methods=["GET"]))
    return routes
