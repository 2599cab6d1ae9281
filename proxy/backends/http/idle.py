"""The idle connections to one app, and who may use each. No I/O.

A connection that has carried a body may still hold part of it, unread. So from then on it serves
only the same caller, and those bytes can spoil no one else's call.
"""

from typing import Generic, TypeVar

Connection = TypeVar("Connection")

ANYONE = None


class IdleConnections(Generic[Connection]):
    """The latest is used first, so that those which are not needed grow old and close."""

    def __init__(self) -> None:
        self._callers: dict[Connection, object] = {}
        self._by_caller: dict[object, dict[Connection, None]] = {}

    def add(self, connection: Connection, caller: object) -> None:
        self._callers[connection] = caller
        if caller in self._by_caller:
            self._by_caller[caller][connection] = None
        else:
            self._by_caller[caller] = {connection: None}

    def take(self, caller: object) -> Connection | None:
        if (theirs := self._by_caller.get(caller)) is None:
            return None if caller is ANYONE else self.take(ANYONE)
        connection, _ = theirs.popitem()
        del self._callers[connection]
        if not theirs:
            del self._by_caller[caller]
        return connection

    def remove(self, connection: Connection) -> None:
        if connection in self._callers:
            caller = self._callers.pop(connection)
            del self._by_caller[caller][connection]
            if not self._by_caller[caller]:
                del self._by_caller[caller]
