"""Checks a request against its tool's schema, in a child process that cannot hold this one up."""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import PIPE, Process

import msgspec

from tollhouse.explorer.listing import Document
from tollhouse.wire.sizes import MIB

_COMMAND = sys.executable, "-P", "-m", "tollhouse.explorer.validator"  # -P: not from this folder
_LINE_BYTES = 16 * MIB


class Checker:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._turn = asyncio.Lock()

    async def check(self, schema: str, arguments: str) -> Document:
        """As `validator.check`, with `unchecked` as a sentence."""
        verdict: Document = {"problems": [], "unchecked": "the check took too long"}
        async with self._turn:
            line = b""
            try:
                with contextlib.suppress(ConnectionError, ValueError):  # it ended, or said too much
                    line = await self._ask(msgspec.json.encode([schema, arguments]))
                    verdict = json.loads(line)
            finally:
                if not line.endswith(b"\n"):
                    await self.close()
        if why := verdict["unchecked"]:
            verdict["unchecked"] = f"The request could not be checked against this tool: {why}."
        return verdict

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _ask(self, request: bytes) -> bytes:
        # In a session of its own, so that Ctrl-C reaches only us.
        process = self._process = self._process or await asyncio.create_subprocess_exec(
            *_COMMAND, stdin=PIPE, stdout=PIPE, limit=_LINE_BYTES, start_new_session=True
        )
        assert process.stdin and process.stdout
        process.stdin.write(request + b"\n")
        await process.stdin.drain()
        return await process.stdout.readline()
