"""Reads one HTTP/1.1 answer from bytes, within limits that hold against an unattested server."""

import httptools
from multidict import CIMultiDict

from tollhouse.wire.headers import list_items
from tollhouse.wire.sizes import KIB, MIB

FIELD_BYTES = 64 * KIB  # of a name with its value
MAX_FIELDS = 1024
HEAD_BYTES = MIB  # of the head with any 1xx before it, and likewise of trailers

_FIELD_PUNCTUATION_BYTES = len(b": \r\n\r\n")
_INVALID = "the answer is not valid HTTP"
_TOO_LARGE = "the answer's headers are too large"


class AnswerParser:
    """The `on_` methods are httptools's callbacks."""

    def __init__(self, method: str) -> None:
        self.status = 0  # until the final head has arrived
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.trailers: CIMultiDict[str] = CIMultiDict()
        self.pieces: list[bytes] = []  # of the body, for the owner to take
        self.interim = False  # whether a 1xx has arrived
        self.complete = False
        self.keep_alive = False
        self._bodiless = method == "HEAD"
        self._field_bytes = 0
        self._head_bytes = 0
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Raises ConnectionError, also for what follows a complete answer."""
        # httptools keeps an unfinished field to itself, so we count the bytes that yield nothing.
        self._field_bytes += len(data)
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            ours = error.__context__  # what a callback raised
            raise ours if isinstance(ours, ConnectionError) else ConnectionError(_INVALID) from None
        if self.complete:
            del self._parser  # which refers to us, and would keep the body until a collection
        elif (
            self._field_bytes > FIELD_BYTES + _FIELD_PUNCTUATION_BYTES
            or self._head_bytes > HEAD_BYTES
        ):
            raise ConnectionError(_TOO_LARGE)

    def feed_close(self) -> None:
        """For TLS's close_notify only. Anyone on the path can cut a connection without it."""
        framed = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        if self.status and not framed:
            self.complete = True

    def on_message_begin(self) -> None:
        if self.complete:
            raise ConnectionError("an answer came that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._field_bytes = 0
        if len(name) + len(value) > FIELD_BYTES:
            raise ConnectionError(_TOO_LARGE)
        fields = self.trailers if self.status else self.headers
        if len(fields) == MAX_FIELDS:
            many = f"the answer has more than {MAX_FIELDS} headers"
            raise ConnectionError(_TOO_LARGE if self.status else many)
        fields.add(name.decode(), value.rstrip(b" \t").decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        self._field_bytes = 0
        status = self._parser.get_status_code()
        if status < 100 or status == 101:  # we never ask to switch protocols
            raise ConnectionError(_INVALID)
        if status < 200:
            self.interim = True
            self.headers.clear()
            return
        for codings in self.headers.getall("Transfer-Encoding", ()):
            if list_items(codings.encode(errors="replace")) != [b"chunked"]:
                raise ConnectionError(_INVALID)
        self.status = status
        if self._bodiless:  # which the parser cannot be told
            self.on_message_complete()

    def on_body(self, piece: bytes) -> None:
        if self.complete or not self.status:
            raise ConnectionError(_INVALID)
        self._field_bytes = self._head_bytes = 0
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self.keep_alive = self._parser.should_keep_alive()
