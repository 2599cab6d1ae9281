"""Finds the declared endpoints that a route key reaches, as fast among many as among few."""

import re
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from tollhouse.manifest.routes import BadPath, Segments, key_segments, route_key

T = TypeVar("T")

Pattern = tuple[str | None, ...]  # None stands for {name}
REST = ""  # and this, which is no segment, for a last {name...}

# With these, no manifest can make a request slow for the apps beside it.
MAX_SEGMENTS = 32
MAX_DOTS = 16
MAX_MATCHES = 32

PLACEHOLDER = re.compile(r"\{([^{}/]+?)(?:\.\.\.)?\}")  # gives the name of its argument

_PARAMETER = re.compile(r"\{[\w-]+\}")
_REST = re.compile(r"\{[\w-]+\.\.\.\}")


def endpoint_pattern(endpoint: str) -> Pattern:
    """Raises BadPath."""
    segments = key_segments(route_key(endpoint))
    if len(segments) > MAX_SEGMENTS or any(segment.count(".") > MAX_DOTS for segment in segments):
        raise BadPath("the endpoint has too many segments or dots")
    if segments and _REST.fullmatch(segments[-1]):
        segments = (*segments[:-1], REST)
    return tuple(None if _PARAMETER.fullmatch(segment) else segment for segment in segments)


class _Node(Generic[T]):
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.children: dict[str | None, _Node[T]] = {}
        self.values: list[T] = []


class Patterns(Generic[T]):
    """A tree of endpoints, one level for each segment."""

    def __init__(self, entries: Iterable[tuple[Pattern, T]]) -> None:
        self._root = _Node[T](())
        self._has_rest = False
        for pattern, value in entries:
            self._has_rest |= REST in pattern
            node = self._root
            for segment in pattern:
                if segment not in node.children:
                    node.children[segment] = _Node((*node.pattern, segment))
                node = node.children[segment]
            node.values.append(value)

    def reached_by(self, segments: Segments) -> list[T]:
        """The values of the endpoints that match, less those that a closer match rules out.

        Raises BadPath.
        """
        nodes = [self._root]
        by_format: list[_Node[T]] = []
        by_rest = _children(nodes, (REST,)) if self._has_rest else []
        for segment in segments:
            if "." in segment:
                by_format += (n for n in _children(nodes, _stems(segment)) if n.values)
            nodes = _children(nodes, (segment, None))
            if self._has_rest:  # it may be empty, since /files/ has the key of /files
                by_rest += _children(nodes, (REST,))
            if len(nodes) + len(by_format) + len(by_rest) > MAX_MATCHES:
                raise BadPath(f"the path fits more than {MAX_MATCHES} endpoints")
            if not nodes:
                break
        whole = [node for node in nodes if node.values] + by_rest
        best = [n for n in whole if not any(_narrower(o.pattern, n.pattern) for o in whole)]
        # An endpoint that spells the dot out, as /browse.help does, is no format of /browse.
        formats = [n for n in by_format if not any(_spells(o.pattern, n.pattern) for o in best)]
        return [value for node in best + formats for value in node.values]


def _children(nodes: list[_Node[T]], names: Sequence[str | None]) -> list[_Node[T]]:
    return [node.children[name] for node in nodes for name in names if name in node.children]


def _stems(segment: str) -> list[str]:
    """What `segment` could be a format of, as browse.json is of browse."""
    parts = segment.split(".", MAX_DOTS + 1)
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _spells(pattern: Pattern, stem: Pattern) -> bool:
    return len(pattern) >= len(stem) and bool(pattern[len(stem) - 1])


def _narrower(one: Pattern, other: Pattern) -> bool:
    """Of two patterns that match one path, whether `one` is nowhere the looser of them."""
    if one == other or (REST in one and (REST not in other or len(one) < len(other))):
        return False
    return all(a or not b for a, b in zip(one, other, strict=False))
