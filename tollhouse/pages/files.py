"""Serves a page's own files and the shared ones, under a policy that lets nothing else run."""

import re
from importlib import resources

from aiohttp import web
from yarl import URL

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = "Content-Security-Policy"
# As a policy writes one. Anything more, such as a semicolon or a star, would change the policy.
_ORIGIN = re.compile(r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?")


class PageFiles:
    """`package`'s files at `/NAME`, its index.html at `/`, and this package's at `/shared/NAME`.

    The page may reach only its own origin, and submit no form.
    """

    def __init__(self, package: str) -> None:
        self._files = _read(package, "") | _read(__package__, "shared/")
        self._headers = {
            _POLICY: _policy(),
            "Cache-Control": "no-store",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }

    def add_to(self, app: web.Application) -> None:
        """Every answer of `app` gets the security headers, not only the files."""
        app.on_response_prepare.append(self._add_headers)
        for path in ("", *self._files):
            app.router.add_get(f"/{path}", self._serve)

    def let_fetch(self, url: str) -> None:
        """From this URL's origin too, in place of any named before. Raises ValueError."""
        if not _ORIGIN.fullmatch(origin := str(URL(url).origin())):
            raise ValueError(f"{origin!r} is not an origin, such as https://id.example")
        self._headers[_POLICY] = _policy(origin)

    def serves(self, request: web.Request) -> bool:
        """Whether it is for a file, which is the same for everyone."""
        return request.match_info.handler == self._serve

    async def _serve(self, request: web.Request) -> web.Response:
        body, media = self._files[request.path[1:] or "index.html"]
        return web.Response(body=body, content_type=media, charset="utf-8")

    async def _add_headers(self, _request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._headers)


def _read(package: str, folder: str) -> dict[str, tuple[bytes, str]]:
    return {
        folder + file.name: (file.read_bytes(), _TYPES[kind])
        for file in resources.files(package).iterdir()
        if (kind := file.name.rpartition(".")[2]) in _TYPES
    }


def _policy(*connect: str) -> str:
    sources = {
        "default-src": ["'none'"],
        "script-src": ["'self'"],
        "style-src": ["'self'"],
        "connect-src": ["'self'", *connect],
        "img-src": ["'self'", "blob:"],
        "media-src": ["blob:"],
        "base-uri": ["'none'"],
        "form-action": ["'none'"],
        "frame-ancestors": ["'none'"],
        # With Trusted Types and no policy, the browser refuses to parse any string as markup.
        "require-trusted-types-for": ["'script'"],
        "trusted-types": ["'none'"],
    }
    return "; ".join(f"{name} {' '.join(allowed)}" for name, allowed in sources.items())
