"""Runs the official MCP conformance suite on the endpoint, with a stand-in as the app's server.

    python -m bench.mcp_conformance npx @modelcontextprotocol/conformance server --suite all

The suite needs Node.js 22. Parts of it cannot speak TLS, so it goes through a relay of bytes.
"""

import asyncio
import contextlib
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.rig import free_port
from tests.support.manager import Manager
from tests.support.scripted_app import Seen
from tests.support.scripted_mcp import DONE, ScriptedServer, event, finish, progress

_TEXT = DONE["content"][0]
_IMAGE = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
_RESOURCE = {"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/plain", "text": "c"}}
_RESULTS = {
    "test_simple_text": DONE,
    "test_image_content": {"content": [_IMAGE]},
    "test_audio_content": {"content": [{"type": "audio", "mimeType": "audio/wav", "data": "UklG"}]},
    "test_embedded_resource": {"content": [_RESOURCE]},
    "test_multiple_content_types": {"content": [_TEXT, _IMAGE, _RESOURCE]},
    "test_error_handling": DONE | {"isError": True},
}
_PLAIN = ("test_tool_with_progress", "test_streaming_elicitation", "test_logging_tool")
_STRING = {"type": "string"}
_SCHEMAS = {
    "test_custom_headers": {
        "properties": {"region": _STRING | {"x-mcp-header": "Region"}},
        "required": ["region"],
    },
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"name": _STRING, "address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["name"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}


def _run_tool(seen: Seen) -> None:
    params = seen.message["params"]
    seen.start_stream()
    event(seen, method="notifications/message", params={"level": "info", "data": "begun"})
    for step in (0, 50, 100) if "_meta" in params else ():
        progress(seen, progress=step, total=100)
        time.sleep(0.05)
    finish(seen, _RESULTS.get(params["name"], DONE))


async def _pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(sink):
        while piece := await source.read(65536):
            sink.write(piece)


async def _relay(
    manager: Manager, source: asyncio.StreamReader, sink: asyncio.StreamWriter
) -> None:
    answers, requests = await asyncio.open_connection(
        "127.0.0.1", manager.port, ssl=manager.tls, server_hostname="localhost"
    )
    await asyncio.gather(_pipe(source, requests), _pipe(answers, sink))


async def main(command: list[str]) -> int:
    tools = [
        {"name": name, "description": name, "inputSchema": _SCHEMAS.get(name, {})}
        for name in (*_RESULTS, *_PLAIN, *_SCHEMAS)
    ]
    manifest, port = {"x-privasys": {"mcp": "/mcp"}, "tools": tools}, free_port()
    origin = f"http://localhost:{port}"
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Manager(Path(folder), manifest, cors={"origins": [origin]})) as manager,
    ):
        ScriptedServer(manager.start()).tool = _run_tool
        async with await asyncio.start_server(partial(_relay, manager), "127.0.0.1", port):
            suite = await asyncio.create_subprocess_exec(*command, "--url", f"{origin}/mcp")
            return await suite.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
