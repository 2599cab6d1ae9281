"""Unchanged MCP servers on the official SDKs, each with the same tools."""

import contextlib
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.manager import eventually
from tests.support.shared import unavailable

FOLDER = Path(__file__).parent
PYTHON = ["python-sessions", "python-stateless", "python-json"]
TYPESCRIPT = ["ts-sessions", "ts-stateless", "ts-both-eras", "ts-modern-only"]
KINDS = PYTHON + TYPESCRIPT

_REGION = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
MANIFEST = {
    "x-privasys": {"mcp": "/mcp"},
    "tools": [
        {"name": "search", "x-privasys": {"price": {"credits": 5000}}},
        {"name": "slow", "x-privasys": {"price": {"credits": 5000}}},
        {"name": "local", "inputSchema": _REGION},
        {"name": "status"},
    ],
}


def _command(kind):
    language, _, mode = kind.partition("-")
    if language == "python":
        return [sys.executable, FOLDER / "server.py", mode]
    return [*node_command("server.mjs", needs="@modelcontextprotocol"), mode]


def node_command(script, needs):
    if not (shutil.which("node") and (FOLDER / "node_modules" / needs).is_dir()):
        unavailable("needs Node.js, and `npm ci --prefix tests/support/mcp_servers`")
    return ["node", FOLDER / script]


def _listens(process, port):
    assert process.poll() is None, "the MCP server has exited"
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(*kinds):
    """Gives the URL of each, for an app's `upstream`. The server itself is at /mcp."""
    with contextlib.ExitStack() as stack:
        started = {}
        for kind in kinds:
            # Bound but not listening, this keeps the port from others and lets the server have it.
            held = stack.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            port = held.getsockname()[1]
            process = subprocess.Popen([*_command(kind), str(port)], stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            started[kind] = process, port
        for process, port in started.values():
            eventually(lambda process=process, port=port: _listens(process, port), 90)
        yield {kind: f"http://127.0.0.1:{port}" for kind, (_, port) in started.items()}
