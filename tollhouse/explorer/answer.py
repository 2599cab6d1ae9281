"""An answer's bytes, and the parts of them that the page shows."""

import codecs
import itertools
import mimetypes
import re

from tollhouse.explorer.contents import PLAYABLE, Media, decoded, media_in, words_in
from tollhouse.explorer.listing import Document
from tollhouse.wire.events import EventReader
from tollhouse.wire.sizes import MIB

SHOWN_CHARACTERS = 200_000  # the rest can be saved
MAX_MEDIA = 20
_EVENT_BYTES = MIB  # in short lines, an event takes many times its size
_EVENTS, _LINES = "text/event-stream", ("application/x-ndjson", "application/jsonl")
_BINARY = ("application/pdf", "application/zip", "image/", "audio/", "video/", "font/")
_TYPE = re.compile(r"[a-z0-9.+_-]{1,30}/[a-z0-9.+_-]{1,100}")
_CHARSET = re.compile(r'; ?charset="?(iso-8859-1|windows-1252|utf-16)\b')  # besides UTF-8
_serials = itertools.count(1)


class Answer:
    def __init__(self, content_type: str) -> None:
        named, charset = _TYPE.match(content_type.lower()), _CHARSET.search(content_type.lower())
        self.type = named[0] if named else ""
        self.serial = next(_serials)
        self.body = bytearray()
        self.text = ""
        self.prose = ""  # the words of a chat
        self.media: list[Media] = []
        self._is_text = not self.type.startswith(_BINARY) or self.type.endswith("+xml")
        self._clipped = self._ended = False
        decoder = codecs.getincrementaldecoder(charset[1] if charset else "utf-8-sig")
        self._decoder = decoder("replace")
        self._events = EventReader()
        if self.type in _LINES:
            self._events.feed(b"data:")

    @property
    def held_bytes(self) -> int:
        shown = 4 * (len(self.text) + len(self.prose))
        inside = sum(len(content) for _, content in self.media if content is not self.body)
        return len(self.body) + shown + inside

    def add(self, piece: bytes) -> None:
        self.body += piece
        if self._is_text and not self._clipped:
            self._add_text(piece)
        self._read_events(piece)

    def end(self) -> None:
        """However it ended."""
        self._ended = True
        self._read_events(b"\n")  # the last line of JSON may lack its own
        self._events = EventReader()
        if PLAYABLE.fullmatch(self.type):
            self.media = [(self.type, self.body)]
        elif self._is_text and not self.prose:
            document = decoded(self.body)
            self._add_prose(words_in(document))
            self.media = list(itertools.islice(media_in(document), MAX_MEDIA))

    def document(self) -> Document:
        usual = ".txt" if self._is_text else ".bin"
        return {
            "serial": self.serial,
            "type": self.type,
            "size": len(self.body),
            "filename": f"answer{mimetypes.guess_extension(self.type) or usual}",
            "is_text": self._is_text,
            "is_stream": not self._ended or self.type in (_EVENTS, *_LINES),
            "clipped": self._clipped,
            "ended": self._ended,
            "media": [media_type for media_type, _ in self.media],
        }

    def _add_text(self, piece: bytes) -> None:
        try:
            text = self.text + self._decoder.decode(piece)
        except UnicodeError:  # UTF-16 with no byte order mark
            text = "\0"
        self._is_text = "\0" not in text
        self._clipped = len(text) > SHOWN_CHARACTERS
        self.text = text[:SHOWN_CHARACTERS] if self._is_text else self.text

    def _read_events(self, piece: bytes) -> None:
        if len(self.prose) < SHOWN_CHARACTERS and self.type in (_EVENTS, *_LINES):
            # A line of JSON is read as an event's data.
            framed = piece if self.type == _EVENTS else piece.replace(b"\n", b"\n\ndata:")
            self._add_prose("".join(words_in(decoded(e)) for e in self._events.feed(framed)))
            if self._events.held_bytes > _EVENT_BYTES:  # the rest of that event then reads as none
                self._events = EventReader()

    def _add_prose(self, words: str) -> None:
        self.prose = (self.prose + words)[:SHOWN_CHARACTERS]
