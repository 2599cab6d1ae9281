"""Keeps up with the app: whether it can be reached, what it proves and what it offers."""

import asyncio
import contextlib

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.report import VerificationError
from tollhouse.client.asynchronous import AsyncClient
from tollhouse.explorer.changes import Changes
from tollhouse.explorer.listing import Document, Listing, edition_of

PAUSE_SECONDS = 3
UNREACHABLE_PAUSE_SECONDS = 1
UNVERIFIED_PAUSE_SECONDS = 15  # each look then costs the VM a quote
ANSWER_SECONDS = 10


class Watch:
    def __init__(self, client: AsyncClient, changes: Changes) -> None:
        self.listing: Listing | None = None  # the latest that was verified
        self.document: Document = {"tools": []}  # replaced whole, and only when it differs
        self.tabs = 0  # with none, the app is left alone
        self._client = client
        self._changes = changes
        self._wanted = asyncio.Event()

    def look_soon(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pause()):
                    await self._wanted.wait()
            self._wanted.clear()
            await self.look()

    async def look(self) -> None:
        seen: Document = {"error": None, "unreachable": False}
        try:
            # An idle connection would show neither a new image nor a manager that hangs.
            probe = await self._client.request(
                "GET", "/__privasys/ping", headers={"Authorization": ""}, timeout=ANSWER_SECONDS
            )
            attestation = probe.attestation or await self._client.attest()
            if not (self.listing and self.listing.edition == edition_of(attestation)):
                self.listing = Listing(attestation)
                seen |= self.listing.document()
        except VerificationError as error:
            seen |= {"error": str(error), "attestation": error.attestation.document()}
        except TollhouseError as error:
            seen |= {"error": str(error), "unreachable": True}
        else:
            seen["attestation"] = attestation.document()
        if "attestation" in seen:
            seen["attestation"].pop("report_data", None)  # each connection has its own
        if self.document | seen != self.document:
            self.document = self.document | seen
            self._changes.announce()

    def _pause(self) -> float | None:
        if not self.tabs:
            return None
        if self.document.get("unreachable"):
            return UNREACHABLE_PAUSE_SECONDS
        return UNVERIFIED_PAUSE_SECONDS if self.document.get("error") else PAUSE_SECONDS
