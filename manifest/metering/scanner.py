"""Finds the values at some JSON Pointers, in a text of any length that comes in pieces."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from tollhouse.manifest.pointers import steps

TOKEN_BYTES = 2048  # of a key or a number. A pointer's key fits, however it is escaped.
BLANK = b" \t\r\n\x1e\xef\xbb\xbf"  # with RFC 7464's separator, and the bytes of a BOM

Note = Callable[[str, bytes], None]  # is told a pointer, and the start of the value there

_STRING_BODY = rb'[^"\\]*+(?:\\.[^"\\]*+)*+'
_IN_STRING = re.compile(_STRING_BODY, re.DOTALL)
_TO_BRACKET = re.compile(rb'[^]["{}]*+(?:"%b"[^]["{}]*+)*+' % _STRING_BODY, re.DOTALL)
_TO_MEMBER = re.compile(rb'[^]["{},]*+(?:"%b"[^]["{},]*+)*+' % _STRING_BODY, re.DOTALL)
_TO_MARK = re.compile(rb'[^]["{},]*+')


@dataclass(slots=True)
class Place:
    pointer: str | None = None  # if the value here is wanted
    inside: dict[str, "Place"] = field(default_factory=dict)


def places_of(pointers: Iterable[str]) -> Place:
    root = Place()
    for pointer in pointers:
        place = root
        for step in steps(pointer):
            place = place.inside.setdefault(step, Place())
        place.pointer = pointer
    return root


@dataclass(slots=True)
class _Level:
    place: Place
    index: int | None  # None in an object


class Scanner:
    """Reads one object or array in pieces, and keeps nothing that is not on the way to a place.

    It checks no syntax, since a caller can often make an app write NaN or half a character.
    """

    def __init__(self, root: Place, note: Note) -> None:
        self.ended = False
        self._note = note
        self._levels: list[_Level] = []
        self._skipped = 0  # how deep we are in what holds no place
        self._next: Place | None = root  # of the value that comes next
        self._awaits_key = False
        self._in_string = False
        self._escape = b""  # that ended the last piece
        self._token = b""

    def feed(self, data: bytes) -> None:
        data, self._escape, at = self._escape + data, b"", 0
        if not (self._levels or self._skipped):
            data = data.lstrip(BLANK)
            self.ended = self.ended or data[:1] not in (b"", b"{", b"[")
        while at < len(data) and not self.ended:
            keeps = self._awaits_key if self._in_string else self._next is not None
            passed = self._pattern().match(data, at)
            start, at = at, passed.end() if passed else at
            if keeps and len(self._token) <= TOKEN_BYTES:
                token = self._token + data[start:at]
                token = token if self._in_string else token.lstrip(BLANK + b":")
                self._token = token[: TOKEN_BYTES + 1]
            if mark := data[at : at + 1]:
                self._take(mark)
            at += 1

    def _pattern(self) -> re.Pattern[bytes]:
        if self._in_string:
            return _IN_STRING
        if self._skipped:
            return _TO_BRACKET
        return _TO_MARK if self._next or self._awaits_key else _TO_MEMBER

    def _take(self, mark: bytes) -> None:
        if self._in_string:
            self._end_string(mark)
            return
        place, self._next = self._next, None
        token, self._token = self._token.rstrip(), b""
        if place and place.pointer and (token or mark in b'{["'):
            self._note(place.pointer, token or mark)
        if mark == b'"':
            self._in_string = True
        elif mark == b",":
            self._begin_member()
        elif mark in b"{[":
            self._open(place, mark)
        else:
            self._close()

    def _end_string(self, mark: bytes) -> None:
        if mark != b'"':
            self._escape = mark
            return
        self._in_string = False
        if self._awaits_key:
            token, self._token, self._awaits_key = self._token, b"", False
            try:
                key = msgspec.json.decode(b'"%b"' % token, type=str)
            except ValueError:
                return
            self._next = self._levels[-1].place.inside.get(key)

    def _begin_member(self) -> None:
        level = self._levels[-1]
        if level.index is None:
            self._awaits_key = True
        else:
            self._next = level.place.inside.get(str(level.index))
            level.index += 1

    def _open(self, place: Place | None, mark: bytes) -> None:
        self._awaits_key = False
        if place and place.inside:
            self._levels.append(_Level(place, None if mark == b"{" else 0))
            self._begin_member()
        else:
            self._skipped += 1

    def _close(self) -> None:
        self._awaits_key = False
        if self._skipped:
            self._skipped -= 1
        else:
            self._levels.pop()
        self.ended = not (self._levels or self._skipped)
