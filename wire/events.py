"""Server-sent events: their lines, and a reader of whole events for MCP."""

_LINE_ENDS_AS_SPACES = bytes.maketrans(b"\r\n", b"  ")

MEDIA_TYPE = b"text/event-stream"
DATA_FIELD = b"data:", b"\xef\xbb\xbfdata:"  # how its line begins; a stream may have a BOM


def with_line_feeds(piece: bytes, after_cr: bool) -> tuple[bytes, bool]:
    """The piece with each line end as LF, and `after_cr` for the next: a CRLF may span two."""
    if after_cr and piece:
        piece, after_cr = piece.removeprefix(b"\n"), False
    if piece.find(b"\r") < 0:
        return piece, after_cr
    return piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), piece.endswith(b"\r")


def one_line(json: bytes) -> bytes:
    """The same document, since JSON has line ends only between its tokens."""
    return json.translate(_LINE_ENDS_AS_SPACES) if b"\n" in json or b"\r" in json else json


class EventReader:
    """It takes a stream in pieces that may end anywhere."""

    __slots__ = ("_after_cr", "_data", "_line", "held_bytes")

    def __init__(self) -> None:
        self.held_bytes = 0  # of the event that has not ended yet
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that this piece ends."""
        piece, self._after_cr = with_line_feeds(piece, self._after_cr)
        *lines, rest = piece.split(b"\n")
        events = []
        for line in lines:
            self.held_bytes += len(line) + 1
            if self._line:
                line = b"".join((*self._line, line))
                self._line.clear()
            if not line:
                if self._data:
                    events.append(b"\n".join(self._data))
                    self._data.clear()
                self.held_bytes = 0
            elif line.startswith(DATA_FIELD):
                self._data.append(line.partition(b":")[2].removeprefix(b" "))
        if rest:
            self._line.append(rest)
            self.held_bytes += len(rest)
        return events
