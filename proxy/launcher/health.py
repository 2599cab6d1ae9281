"""Asks an app whether it is well."""

import asyncio
import re

from tollhouse.proxy.config.loads import Probe

# A redirect counts as an answer and is never followed, or an app could aim us at any address.
_WELL = re.compile(rb"HTTP/1\.[01] [23]\d\d")


async def answers(host: str, probe: Probe, timeout: float) -> bool:
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(host, probe.port)
            try:
                if probe.path is None:
                    return True
                writer.write(
                    f"GET {probe.path} HTTP/1.1\r\nHost: localhost:{probe.port}\r\n"
                    "Connection: close\r\n\r\n".encode()
                )
                well = _WELL.match(await reader.readline()) is not None
                await _let_finish(reader)
                return well
            finally:
                writer.close()
    except (OSError, ValueError):  # a time-out is an OSError; an endless line is a ValueError
        return False


async def _let_finish(reader: asyncio.StreamReader) -> None:
    """Reads the rest of a short answer, so that checks leave no broken pipes in the app's log."""
    try:
        async with asyncio.timeout(0.05):
            await reader.readexactly(64 * 1024)
    except (asyncio.IncompleteReadError, OSError):
        return
