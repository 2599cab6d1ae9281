"""The idle connections to one app, and who may use each. No I/O.

A connection that has carried a body may still hold part of it, unread. So from then on it serves
only the same sender or the same payer, and those bytes can spoil no one else's call. Both are kept:
one payer may use many connections, and a relay's one connection may carry many payers.
"""

from typing import Generic, TypeVar

Connection = TypeVar("Connection")


class IdleConnections(Generic[Connection]):
    """The latest is used first, so that those which are not needed grow old and close."""

    def __init__(self) -> None:
        self._for_anyone: dict[Connection, None] = {}
        # Under load a sender soon takes its own back, so these are filed only when another looks.
        self._unfiled: dict[object, tuple[Connection, str | None]] = {}
        self._owners: dict[Connection, tuple[object, str | None]] = {}
        self._by_sender: dict[object, Connection] = {}
        self._by_payer: dict[str | None, dict[Connection, None]] = {}

    def add_for_anyone(self, connection: Connection) -> None:
        self._for_anyone[connection] = None

    def add_for(self, connection: Connection, sender: object, payer: str | None) -> None:
        if sender in self._unfiled:
            self._file()
        self._unfiled[sender] = connection, payer

    def take(self, sender: object, payer: str | None) -> Connection | None:
        if sender is not None and sender in self._unfiled:
            return self._unfiled.pop(sender)[0]
        self._file()
        connection = self._by_sender.get(sender)
        if connection is None:
            connection = next(reversed(self._by_payer.get(payer) or self._for_anyone), None)
        if connection is not None:
            self.remove(connection)
        return connection

    def remove(self, connection: Connection) -> None:
        self._file()
        if (owners := self._owners.pop(connection, None)) is None:
            self._for_anyone.pop(connection, None)
            return
        sender, payer = owners
        if self._by_sender.get(sender) is connection:
            del self._by_sender[sender]
        if payer is not None:
            theirs = self._by_payer[payer]
            del theirs[connection]
            if not theirs:
                del self._by_payer[payer]

    def _file(self) -> None:
        for sender, (connection, payer) in self._unfiled.items():
            self._owners[connection] = sender, payer
            if sender is not None:
                self._by_sender[sender] = connection
            if payer is not None:
                self._by_payer.setdefault(payer, {})[connection] = None
        self._unfiled.clear()
