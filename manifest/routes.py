"""Reduces every spelling of a path to a route key.

The app gets the path as sent, and frameworks disagree on what an odd path means. To one,
`/items/a%2Fb` has three segments; to another, two. So the key of an odd path also carries every
other way to read it, and a price or access rule that any of them reaches applies.
"""

import re
from collections.abc import Callable
from typing import Final
from urllib.parse import unquote

Segments = tuple[str, ...]

RESERVED: Final = "/__privasys/"  # keys under it are the manager's, and reach no app

# These bound the work that one odd path can cause. Plain paths have no such limits.
MAX_READINGS = 32
MAX_SEGMENTS = 256
MAX_CHARACTERS = 8192

# Printable ASCII with no `%`, `;` or `\`, and no empty or dot segment.
_PLAIN = re.compile(r"(?:/(?!\.\.?(?:/|\Z))[!-$&-.0-:<-\[\]-~]++)*+/?")
_BROKEN_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
# C strings end at NUL and the `$` of a route's pattern matches before LF, so either could hide
# the end of a path. Surrogates stand for bytes that are not UTF-8, which some decoders drop.
_UNREADABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class BadPath(ValueError):
    """The path has no safe meaning. The caller gets 400."""


class AmbiguousKey(str):
    """The route key of a path that can be read in several ways. It equals the usual reading."""

    readings: frozenset[Segments]


def route_key(path: str) -> str:
    """The key of a request path as sent, without its query. Raises BadPath."""
    if _PLAIN.fullmatch(path):
        return path.lower().removesuffix("/") or "/"
    usual, readings = _read(path)
    key = "/" + "/".join(_folded(usual))
    if len(folded := frozenset(map(_folded, readings))) == 1:
        return key
    ambiguous = AmbiguousKey(key)
    ambiguous.readings = folded
    return ambiguous


def key_readings(key: str) -> frozenset[Segments]:
    return key.readings if isinstance(key, AmbiguousKey) else frozenset([key_segments(key)])


def key_segments(key: str) -> Segments:
    return tuple(filter(None, key.split("/")))


def decoded_path(path: str) -> str:
    """The path, percent-decoded once. Raises BadPath."""
    if _BROKEN_ESCAPE.search(path):
        raise BadPath("the path has a % that two hex digits do not follow")
    decoded = unquote(path, errors="surrogateescape")
    if _UNREADABLE.search(decoded):
        raise BadPath("the path has a control character, or bytes that are not UTF-8")
    return decoded


def path_readings(path: str) -> set[str]:
    """All that an app might take the path for, keeping case and a trailing slash."""
    if _PLAIN.fullmatch(path):
        return {path}
    return {"/" + "/".join(reading) for reading in _read(path)[1]}


def _read(path: str) -> tuple[Segments, set[Segments]]:
    """The reading that takes every step, and those of apps that skip or reorder some."""
    if len(path) > MAX_CHARACTERS:
        raise BadPath(f"the path is longer than {MAX_CHARACTERS} characters")
    decoded = decoded_path(path)
    if decoded.count("/") + decoded.count("\\") > MAX_SEGMENTS:
        raise BadPath(f"the path has more than {MAX_SEGMENTS} segments")
    sent = tuple(path.removeprefix("/").split("/"))
    usual = _decode(sent)
    for step in _AFTER_DECODING:
        usual = step(usual)
    early = _with_and_without(_BEFORE_DECODING, {sent})
    return usual, _with_and_without(_AFTER_DECODING, set(map(_decode, early)))


def _with_and_without(
    steps: tuple[Callable[[Segments], Segments], ...], readings: set[Segments]
) -> set[Segments]:
    for step in steps:
        readings = readings.union(map(step, readings))
        if len(readings) > MAX_READINGS:
            raise BadPath("the path can be read in too many ways")
    return readings


def _decode(segments: Segments) -> Segments:
    return tuple(map(unquote, segments))


def _split_at_slashes(segments: Segments) -> Segments:
    return tuple("/".join(segments).split("/"))


def _split_at_backslashes(segments: Segments) -> Segments:
    return tuple(part for segment in segments for part in segment.split("\\"))


def _drop_host(segments: Segments) -> Segments:
    """An app that parses the target as a URL takes the `x` of `//x/browse` for a host."""
    host = next((index for index, segment in enumerate(segments) if segment), 0)
    return segments[host + 1 :] if host and any(segments[host + 1 :]) else segments


def _cut_parameters(segments: Segments) -> Segments:
    return tuple(segment.partition(";")[0] for segment in segments)


def _collapse(segments: Segments) -> Segments:
    return (*filter(None, segments[:-1]), segments[-1])


def _resolve_dots(segments: Segments) -> Segments:
    resolved: list[str] = []
    for segment in segments:
        if segment == "..":
            del resolved[-1:]
        elif segment != ".":
            resolved.append(segment)
    return (*resolved, "") if segments[-1] in (".", "..") else tuple(resolved)


_BEFORE_DECODING = (_split_at_backslashes, _drop_host, _cut_parameters, _resolve_dots)
_AFTER_DECODING = (
    _split_at_slashes,
    _split_at_backslashes,
    _cut_parameters,
    _collapse,
    _resolve_dots,
)


def _folded(segments: Segments) -> Segments:
    return tuple(_fold(segment) for segment in segments if segment)


def _fold(segment: str) -> str:
    """Joins whatever a router that trims segments, or ignores case by any rule, would join.

    Lower-casing alone misses the long s and the two Turkish i's, which such routers take for ASCII.
    """
    trimmed = segment.strip()
    if trimmed in ("", ".", ".."):
        return segment
    return trimmed.replace("\u0130", "i").upper().casefold()
