"""Server-sent events, as MCP uses them: each event's data is one message."""

_BOM = b"\xef\xbb\xbf"
_LINE_ENDS_AS_SPACES = bytes.maketrans(b"\r\n", b"  ")

MEDIA_TYPE = b"text/event-stream"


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
        if self._after_cr and piece:
            piece, self._after_cr = piece.removeprefix(b"\n"), False
        if b"\r" in piece:
            self._after_cr = piece.endswith(b"\r")
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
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
            elif line.startswith((b"data:", _BOM + b"data:")):
                self._data.append(line.partition(b":")[2].removeprefix(b" "))
        if rest:
            self._line.append(rest)
            self.held_bytes += len(rest)
        return events
