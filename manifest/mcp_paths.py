"""The paths of an app that is an MCP server: the server's own, and a plain one for each tool."""

from urllib.parse import quote, unquote

from tollhouse.manifest.routes import RESERVED, BadPath, key_readings, key_segments, route_key
from tollhouse.wire import mcp

TOOLS_PATH = RESERVED + "tools/"


def tool_path(name: str) -> str:
    return TOOLS_PATH + quote(name, safe="")


def escaped_path(path: str) -> str:
    """With only what a URL's path may hold. Escapes that it already has are kept."""
    return quote(path, "%/:@!$&'()*+,;=")


def has_plain_route(name: str) -> bool:
    """Clients would price `../other` as this tool, and the manager would route it elsewhere."""
    try:
        return route_key(tool_path(name)).startswith(TOOLS_PATH)
    except BadPath:
        return False


def tool_named_by(path: str) -> str | None:
    """Of a path as sent: tools' names keep their case, which a route key loses."""
    return unquote(path.removeprefix(TOOLS_PATH)) if path.startswith(TOOLS_PATH) else None


def is_endpoint(server_path: str | None, key: str) -> bool:
    """Whether the manager's own MCP endpoint answers there."""
    return key == mcp.PATH or (server_path is not None and key == route_key(server_path))


def may_reach(server_path: str, key: str) -> bool:
    """A server that is mounted at a path also answers below it."""
    server = key_segments(route_key(server_path))
    return any(reading[: len(server)] == server for reading in key_readings(key))
