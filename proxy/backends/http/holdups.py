"""Measures how a caller holds an app up, so that the charge rule can tell whose a break is."""

from tollhouse.proxy.core.errors import AppFault
from tollhouse.wire.sizes import MIB

# After we read again, an app that has given up leaves only what its kernel and ours had buffered,
# and that comes at once. So waiting for more, or getting more than they hold, shows that it lives.
_ALIVE_AFTER_WAIT_SECONDS = 0.5
_ALIVE_AFTER_BYTES = 64 * MIB


class Holdups:
    """Of one exchange. Each `now` is the event loop's time."""

    def __init__(self) -> None:
        self._upload_wait = 0.0
        self._awaiting_upload_since: float | None = None
        self._unread = 0.0
        self._unread_since: float | None = None
        self._awaiting_app_since: float | None = None
        self._waited_since_unread = 0.0
        self._bytes_since_unread = 0

    def await_upload(self, now: float) -> None:
        self._awaiting_upload_since = now

    def upload_moved(self, now: float) -> None:
        self._upload_wait += _since(self._awaiting_upload_since, now)
        self._awaiting_upload_since = None

    def stop_reading(self, now: float) -> None:
        if self._unread_since is None:
            self._unread_since = now

    def excuse(self, seconds: float, now: float) -> None:
        if self._unread_since is not None:
            self._unread_since = min(now, self._unread_since + seconds)

    def read_again(self, now: float) -> None:
        pause, self._unread_since = _since(self._unread_since, now), None
        self._unread += pause
        if pause >= _ALIVE_AFTER_WAIT_SECONDS:
            self._waited_since_unread, self._bytes_since_unread = 0.0, 0

    def await_app(self, now: float) -> None:
        self._awaiting_app_since = now

    def received(self, size: int, now: float) -> None:
        self._waited_since_unread += _since(self._awaiting_app_since, now)
        self._awaiting_app_since = None
        self._bytes_since_unread += size
        if (
            self._waited_since_unread >= _ALIVE_AFTER_WAIT_SECONDS
            or self._bytes_since_unread > _ALIVE_AFTER_BYTES
        ):
            self._unread, self._waited_since_unread, self._bytes_since_unread = 0.0, 0.0, 0

    def explain(self, fault: AppFault, now: float) -> None:
        self.received(0, now)
        if self._awaiting_upload_since is not None:
            fault.upload_wait_seconds = self._upload_wait + now - self._awaiting_upload_since
        fault.unread_seconds = self._unread + _since(self._unread_since, now)


def _since(start: float | None, now: float) -> float:
    return 0.0 if start is None else now - start
