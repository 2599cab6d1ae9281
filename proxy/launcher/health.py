"""Asks an app whether it is well."""

import asyncio
import re

from tollhouse.proxy.config.loads import Probe

# A redirect counts as an answer and is never followed, or an app could aim us at any address.
_WELL = range(200, 400)
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")

CLOSED = "its port takes no connection"


async def complaint(host: str, probe: Probe, timeout: float) -> str | None:
    """None if it is well."""
    connected = False
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(host, probe.port)
            connected = True
            try:
                if probe.path is None:
                    return None
                writer.write(
                    f"GET {probe.path} HTTP/1.1\r\nHost: localhost:{probe.port}\r\n"
                    "Connection: close\r\n\r\n".encode()
                )
                found = _STATUS.match(await reader.readline())
                await _let_finish(reader)
            finally:
                writer.close()
    except (OSError, ValueError):  # a time-out is an OSError; an endless line is a ValueError
        return "it does not answer" if connected else CLOSED
    if found is None:
        return "it does not speak plain HTTP/1"
    return None if int(found[1]) in _WELL else f"it answers {found[1].decode()}"


async def _let_finish(reader: asyncio.StreamReader) -> None:
    """Reads the rest of a short answer, so that checks leave no broken pipes in the app's log."""
    try:
        async with asyncio.timeout(0.05):
            await reader.readexactly(64 * 1024)
    except (asyncio.IncompleteReadError, OSError):
        return
