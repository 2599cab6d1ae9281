"""An MCP server on the official Python SDK, which knows nothing of Tollhouse.

python server.py sessions|stateless|json PORT
"""

import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

server = MCPServer("library", log_level="ERROR")
searches = []


class Found(BaseModel):
    found: str
    words: int


@server.tool()
async def search(query: str, ctx: Context) -> Found:
    """Searches the library."""
    searches.append(query)
    await ctx.report_progress(1, 2, f"looking for {query}")
    if query == "nothing":
        raise ToolError("nothing was found")
    return Found(found=f"all about {query}", words=len(query.split()))


@server.tool()
async def slow(folder: str, ctx: Context, message: str = "") -> str:
    """Runs until the folder has a file `go`, and leaves files there that say how far it got."""
    try:
        await ctx.report_progress(1, 2, message or None)
        Path(folder, "begun").touch()
        while not Path(folder, "go").exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        Path(folder, "cancelled").touch()
        raise
    return "finished"


@server.tool()
def local(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region


@server.tool()
def status(ctx: Context) -> dict[str, object]:
    session = (ctx.headers or {}).get("mcp-session-id")
    return {"searches": searches, "session": session, "version": ctx.protocol_version}


@server.tool()
def unlisted() -> str:
    searches.append("unlisted")
    return "not for sale"


if __name__ == "__main__":
    mode, port = sys.argv[1], int(sys.argv[2])
    options = {"stateless_http": mode == "stateless", "json_response": mode == "json"}
    server.run("streamable-http", port=port, **options)
