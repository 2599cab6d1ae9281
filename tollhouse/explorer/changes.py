"""Tells those who wait that something has changed. They then look for themselves."""

import asyncio


class Changes:
    def __init__(self) -> None:
        self.next = asyncio.Event()  # take it before looking, and wait for it afterwards

    def announce(self) -> None:
        self.next.set()
        self.next = asyncio.Event()
