"""Finds the declared endpoints that a route key reaches, as fast among many as among few."""

import re
from collections.abc import Iterable
from typing import Generic, TypeVar

from tollhouse.manifest.routes import Segments, key_segments, route_key

T = TypeVar("T")

Pattern = tuple[str | None, ...]  # None stands for {name}

_PARAMETER = re.compile(r"\{[\w-]+\}")


def endpoint_pattern(endpoint: str) -> Pattern:
    """Raises BadPath."""
    segments = key_segments(route_key(endpoint))
    return tuple(None if _PARAMETER.fullmatch(segment) else segment for segment in segments)


class _Node(Generic[T]):
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.children: dict[str | None, _Node[T]] = {}
        self.longest_child = 0
        self.values: list[T] = []


class Patterns(Generic[T]):
    """A tree of endpoints, one level for each segment."""

    def __init__(self, entries: Iterable[tuple[Pattern, T]]) -> None:
        self._root = _Node[T](())
        for pattern, value in entries:
            node = self._root
            for segment in pattern:
                if segment not in node.children:
                    node.children[segment] = _Node((*node.pattern, segment))
                    node.longest_child = max(node.longest_child, len(segment or ""))
                node = node.children[segment]
            node.values.append(value)

    def reached_by(self, segments: Segments) -> list[T]:
        """The values of the endpoints that match, less those that a closer match rules out."""
        nodes = [self._root]
        by_format: list[_Node[T]] = []
        for segment in segments:
            if "." in segment:
                by_format += (found for node in nodes for found in _stems(node, segment))
            nodes = [n.children[s] for n in nodes for s in (segment, None) if s in n.children]
            if not nodes:
                break
        whole = [node for node in nodes if node.values]
        best = [n for n in whole if not any(_narrower(o.pattern, n.pattern) for o in whole)]
        # An endpoint that spells the dot out, as /browse.help does, is no format of /browse.
        formats = [n for n in by_format if not any(o.pattern[len(n.pattern) - 1] for o in best)]
        return [value for node in best + formats for value in node.values]


def _stems(node: _Node[T], segment: str) -> Iterable[_Node[T]]:
    """The endpoints under `node` of which `segment` names a format, as browse.json of browse."""
    dot = 0
    while (dot := segment.find(".", dot + 1, node.longest_child + 1)) > 0:
        if (child := node.children.get(segment[:dot])) and child.values:
            yield child


def _narrower(one: Pattern, other: Pattern) -> bool:
    """Of two patterns that match one path, whether `one` has all the other's literals and more."""
    return one != other and all(a or not b for a, b in zip(one, other, strict=True))
