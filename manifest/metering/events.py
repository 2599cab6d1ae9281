"""Cuts an answer into events, and looks into each. However long one is, little of it is kept."""

from enum import StrEnum
from functools import lru_cache
from typing import Protocol

from tollhouse.manifest.metering.scanner import BLANK, Scanner
from tollhouse.wire.events import DATA_FIELD, MEDIA_TYPE, with_line_feeds
from tollhouse.wire.headers import media_type_in
from tollhouse.wire.sizes import KIB

KEPT_BYTES = 16 * KIB  # of one line, and of one event

_MOST_AT_ONCE = 64  # events that are read the quick way


class Framing(StrEnum):
    SSE = "sse"  # an event is a block with a `data` field
    LINES = "lines"  # a line that is not blank
    JSON = "json"  # likewise, but an object or array goes on until it closes


@lru_cache(maxsize=64)
def framing_of(content_type: bytes) -> Framing:
    media_type = media_type_in(content_type)
    if media_type == MEDIA_TYPE:
        return Framing.SSE
    is_json = media_type in (b"", b"application/json") or media_type.endswith(b"+json")
    return Framing.JSON if is_json else Framing.LINES


class Reader(Protocol):
    def read_if_plain(self, text: bytes) -> bool: ...

    def scanner(self) -> Scanner: ...


class Events:
    def __init__(self, framing: Framing, reader: Reader) -> None:
        self.count = 0  # an event counts from its start
        self._sse, self._spans = framing is Framing.SSE, framing is Framing.JSON
        self._reader = reader
        self._after_cr = False
        self._partial = b""  # of a line
        self._overflowed = False  # whether that line's start has been passed on
        self._in_data = False  # whether that line is a `data` field
        self._text: bytes | None = None  # of the event that has begun, until a scanner takes it
        self._scanner: Scanner | None = None

    def feed_if_plain(self, data: bytes) -> bool:
        """The quick way, for a few whole events of one line each. Otherwise it counts none."""
        if self._partial or self._overflowed or self._text is not None or len(data) > KEPT_BYTES:
            return False
        if self._sse:
            texts = data[5:-2].split(b"\n\ndata:", _MOST_AT_ONCE)
            whole = data[:5] == b"data:" and data[-2:] == b"\n\n" and data.find(b"\r") < 0
            line_ends = 2 * len(texts)
        else:
            texts = data[:-1].split(b"\n", _MOST_AT_ONCE)
            whole, line_ends = data[-1:] == b"\n", len(texts)
        if whole and data.count(b"\n") == line_ends and all(map(self._reader.read_if_plain, texts)):
            self.count += len(texts)
            self._after_cr = False
            return True
        return False

    def feed(self, data: bytes) -> None:
        if self._sse:
            data, self._after_cr = with_line_feeds(data, self._after_cr)
        lines = (self._partial + data).split(b"\n")
        self._partial = lines.pop()
        take = self._take_field if self._sse else self._take_line
        for line in lines:
            take(line, True)
            self._overflowed = False
        if len(self._partial) > KEPT_BYTES:
            take(self._partial, False)
            self._partial, self._overflowed = b"", True

    def finish(self) -> None:
        """At the answer's end, or where it was cut."""
        if self._partial:
            self.feed(b"\n")
        self._end_event()

    def _take_field(self, line: bytes, _ends: bool) -> None:
        if self._overflowed:
            if self._in_data:
                self._add(line)
        elif line:
            self._in_data = line.startswith(DATA_FIELD)
            if self._in_data:
                value = line.partition(b":")[2]
                self._add(value if self._text is None else b"\n" + value)
        else:
            self._end_event()

    def _take_line(self, line: bytes, ends: bool) -> None:
        if self._text is None and not line.lstrip(BLANK):
            return
        self._add(line)
        if ends:
            if self._spans and not self._scanner:
                self._read_text()
            if self._spans and self._scanner and not self._scanner.ended:
                self._scanner.feed(b"\n")
            else:
                self._end_event()

    def _add(self, part: bytes) -> None:
        if self._text is None:
            self.count += 1
            self._text = b""
        if self._scanner:
            self._scanner.feed(part)
            return
        self._text += part
        if len(self._text) > KEPT_BYTES:
            self._scan(self._text)

    def _scan(self, text: bytes) -> None:
        self._text, self._scanner = b"", self._reader.scanner()
        self._scanner.feed(text)

    def _read_text(self) -> None:
        text, self._text = self._text, b""
        if text and not self._reader.read_if_plain(text):
            self._scan(text)

    def _end_event(self) -> None:
        self._read_text()
        self._text = self._scanner = None
