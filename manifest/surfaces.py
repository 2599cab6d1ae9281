"""The routes that an app opens to the clear leg, where a gateway can read the traffic."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields
from tollhouse.manifest.patterns import REST, Pattern, Patterns
from tollhouse.manifest.routes import (
    BadPath,
    Segments,
    decoded_path,
    key_segments,
    path_readings,
    route_key,
)

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
MAX_PATHS = 256  # each is compared with each request on the clear leg
MAX_RATE = 1_000_000
DEFAULT_RPS = 10
DEFAULT_BURST = 50

_HEALTH_PATHS = ("/healthz", "/readiness")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CREDENTIAL_HEADERS = {"authorization", "cookie", "x-app-auth"} | {
    f"x-privasys-{name}"
    for name in ("sub", "email", "name", "spend", "spend-proof", "transport", "edge")
}


@dataclass(frozen=True, slots=True)
class Surface:
    public: bool  # False: static files, or a route that every app has open
    headers: frozenset[bytes] = frozenset()  # further request headers that may cross


_STATIC = Surface(public=False)


@dataclass(frozen=True, slots=True)
class Opening:
    """One entry of `static` or `public`."""

    path: str
    methods: tuple[str, ...]
    surface: Surface
    prefix: bool
    key: Segments

    def admits(self, path: str) -> bool:
        if not self.prefix:
            return path == self.path
        if self.surface.public:
            return path.startswith(self.path)
        return f"{path}/".startswith(self.path.rstrip("/") + "/")

    def holds(self, pattern: Pattern) -> bool:
        """Whether some path of `pattern` lies here, whatever its case."""
        if REST in pattern:
            pattern = pattern[:-1] + (None,) * (len(self.key) - len(pattern) + 1)
        fits = len(pattern) >= len(self.key) if self.prefix else len(pattern) == len(self.key)
        return fits and all(a in (b, None) for a, b in zip(pattern, self.key, strict=False))


@dataclass(frozen=True, slots=True)
class Surfaces:
    openings: tuple[Opening, ...] = field(default=())
    cors_open: bool = False
    rps: float = DEFAULT_RPS
    burst: int = DEFAULT_BURST

    def match(self, method: str, path: str) -> Surface | None:
        """The surface that holds the path as sent, however it is read.

        `GET /healthz`, `GET /readiness` and `/.well-known/` are open on every app.
        """
        try:
            readings = {decoded_path(path), *path_readings(path)}
        except BadPath:
            return None
        for opening in self.openings:
            if method in opening.methods and all(map(opening.admits, readings)):
                return opening.surface
        if method == "GET" and path in _HEALTH_PATHS:
            return _STATIC
        return _STATIC if all(r.startswith("/.well-known/") for r in readings) else None

    def declares(self, segments: Segments) -> bool:
        if len(segments) == 1 and f"/{segments[0]}" in _HEALTH_PATHS:
            return True
        if len(segments) > 1 and segments[0] == ".well-known":
            return True
        return any(opening.holds(segments) for opening in self.openings)

    def describe(self) -> dict[str, Any] | None:
        """The declaration in manifest form, or None if it opens nothing."""
        if not self.openings:
            return None
        return {
            "static": [o.path for o in self.openings if not o.surface.public],
            "public": [
                {
                    "method": o.methods[0],
                    "path": o.path,
                    "headers": sorted(name.decode() for name in o.surface.headers),
                }
                for o in self.openings
                if o.surface.public
            ],
            "cors": "*" if self.cors_open else "same-origin",
            "limits": {"rps": self.rps, "burst": self.burst},
        }


def read_surfaces(
    declared: Fields, more_static: Iterable[str], closed: list[tuple[Pattern, str]]
) -> Surfaces:
    """`closed` holds each priced, guarded or configure route, with the words that name it."""
    declared.only(("static", "public", "cors", "limits", "direct"))
    static = list(dict.fromkeys([*declared.texts("static"), *more_static]))
    public = declared.get("public", list) or []
    if len(static) + len(public) > MAX_PATHS:
        raise ManifestError(f"`surfaces` lists more than {MAX_PATHS} paths")
    openings = [_public(Fields(e, path=f"surfaces.public[{i}]")) for i, e in enumerate(public)]
    # The closest entry comes first, since it says which headers may cross.
    openings.sort(key=lambda opening: (opening.prefix, -len(opening.path)))
    openings += map(_static, static)
    _check_apart(openings, closed)
    if declared.text("cors") not in ("", "same-origin", "*"):
        declared.refuse("cors", '"same-origin" or "*"')
    if declared.text("direct") not in ("", "private"):
        declared.refuse("direct", '"private"')
    limits = declared.child("limits")
    limits.only(("rps", "burst"))
    rps, burst = limits.members.get("rps", DEFAULT_RPS), limits.members.get("burst", DEFAULT_BURST)
    if type(rps) not in (int, float) or not 0 < rps <= MAX_RATE:
        limits.refuse("rps", f"a number above 0, up to {MAX_RATE}")
    if type(burst) is not int or not 0 < burst <= MAX_RATE:
        limits.refuse("burst", f"a whole number from 1 to {MAX_RATE}")
    return Surfaces(tuple(openings), declared.text("cors") == "*", rps, burst)


def _static(path: str) -> Opening:
    key = _plain_key(path, "surfaces.static")
    if key[:1] == ("api",):
        raise ManifestError(f"`surfaces.static` may not hold {quoted(path)}: /api is never static")
    return Opening(path, ("GET", "HEAD"), _STATIC, path != "/", key)


def _public(entry: Fields) -> Opening:
    entry.only(("method", "path", "headers"))
    method, path = entry.text("method").upper(), entry.text("path")
    if method not in METHODS:
        entry.refuse("method", f"one of {', '.join(METHODS)}")
    key = _plain_key(path, f"{entry.path}.path")
    if not key:
        entry.refuse("path", "a path below the root")
    names = entry.texts("headers")
    for name in names:
        if not _HEADER_NAME.fullmatch(name):
            entry.refuse("headers", "a list of header names")
        if name.lower().replace("_", "-") in _CREDENTIAL_HEADERS:
            raise ManifestError(entry.about("headers", f"may not name {name}: it names a caller"))
    headers = frozenset(name.lower().encode() for name in names)
    return Opening(path, (method,), Surface(True, headers), path.endswith("/"), key)


def _plain_key(path: str, where: str) -> Segments:
    try:
        plain = (
            path.startswith("/") and path_readings(path) == {path} and not set(path) & set("?#*{}")
        )
    except BadPath:
        plain = False
    if not plain:
        raise ManifestError(f'`{where}` needs a plain path such as "/assets/", not {quoted(path)}')
    key = key_segments(route_key(path))
    reserved = key[:1] == ("__privasys",) or key[:2] == ("privasys", "session")
    if reserved or (key == ("privasys",) and path.endswith("/")):
        raise ManifestError(f"`{where}` may not hold {quoted(path)}: that is the manager's own")
    return key


def _check_apart(openings: list[Opening], closed: list[tuple[Pattern, str]]) -> None:
    patterns = Patterns(closed)
    for opening in openings:
        held = [name for pattern, name in closed if opening.holds(pattern)]
        try:
            names = held or patterns.reached_by(opening.key)
        except BadPath as error:
            raise ManifestError(f"`surfaces` opens {quoted(opening.path)}: {error}") from None
        if names:
            raise ManifestError(f"`surfaces` opens {quoted(opening.path)}, which covers {names[0]}")
