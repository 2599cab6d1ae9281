"""JSON lines on stderr, written by a thread so that a slow reader never stalls traffic."""

import atexit
import contextlib
import fcntl
import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

_MAX_WAITING = 50_000
_WRITE_EVERY_SECONDS = 0.1


class RequestRecord(msgspec.Struct, omit_defaults=True, gc=False, tag_field="event", tag="request"):
    """One request. Logs leave the enclave, so it holds no path, query, header, body or payer."""

    time: datetime
    method: str
    status: int = 0  # 0: the caller left before any answer
    ms: float = 0.0
    route: str = "other"  # "app", or the pattern of a management route
    app: str = ""
    tool: str = ""
    code: str = ""
    fault: str = ""  # what went wrong with the app
    call_id: str = ""
    credits: int = 0


class _Writer:
    def __init__(self) -> None:
        self._waiting: deque[object] = deque()
        self._dropped = 0
        self._writing = threading.Lock()
        self._started = False
        self._encoder = msgspec.json.Encoder(enc_hook=str)

    def add(self, entries: Sequence[object]) -> None:
        room = max(0, _MAX_WAITING - len(self._waiting))
        self._waiting.extend(entries[:room])
        self._dropped += len(entries[room:])
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, name="log", daemon=True).start()
            atexit.register(self.flush)

    def _run(self) -> None:
        while True:
            time.sleep(_WRITE_EVERY_SECONDS)
            self.flush()

    def flush(self) -> None:
        if not self._writing.acquire(timeout=1):
            return
        try:
            entries = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if self._dropped:
                entries.append(_entry("log_lines_dropped", {"count": self._dropped}))
                self._dropped = 0
            if entries:
                _write(self._encoder.encode_lines(entries))
        finally:
            self._writing.release()


def _write(lines: bytes) -> None:
    with contextlib.suppress(OSError, ValueError), open(2, "wb", closefd=False) as stderr:
        # Workers share stderr, and a long write to a pipe is not atomic. Closing would not unlock.
        with contextlib.suppress(OSError):
            fcntl.lockf(stderr, fcntl.LOCK_EX)
        try:
            stderr.write(lines)
            stderr.flush()
        finally:
            fcntl.lockf(stderr, fcntl.LOCK_UN)


def _entry(event: str, fields: dict[str, object]) -> msgspec.Raw:
    entry = {"event": event, "time": datetime.now(UTC), **fields}
    try:
        return msgspec.Raw(msgspec.json.encode(entry, enc_hook=str))
    except UnicodeEncodeError:
        return _entry(event, {name: ascii(value) for name, value in fields.items()})


_writer = _Writer()
log_requests = _writer.add
flush_log = _writer.flush


def log(event: str, **fields: object) -> None:
    _writer.add([_entry(event, fields)])


def log_bug(error: BaseException) -> None:
    """Says where our own code failed. The error's text is left out: it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)
    where = [f"{frame.filename}:{frame.lineno}" for frame in frames[-6:]]
    log("internal_error", type=type(error).__name__, where=where)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            log_bug(record.exc_info[1])
        else:
            log("library", logger=record.name, message=record.getMessage())


def capture_library_logs() -> None:
    """Turns what libraries and the event loop report into our lines."""
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
    # It quotes each malformed request as an error. Our handlers report their own bugs.
    logging.getLogger("aiohttp.server").disabled = True
    logging.captureWarnings(True)
    sys.excepthook = lambda _kind, error, _trace: log_bug(error)
