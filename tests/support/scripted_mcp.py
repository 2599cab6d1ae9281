"""An MCP server with sessions, as a ScriptedApp's script, for what no SDK's server does."""

import itertools
import json

JSON = (b"Content-Type", b"application/json")
DONE = {"content": [{"type": "text", "text": "done"}]}


def event(seen, **members):
    seen.chunk(b"event: message\r\ndata: %b\r\n\r\n" % json.dumps(members).encode())


def progress(seen, **params):
    token = seen.message["params"]["_meta"]["progressToken"]
    event(seen, method="notifications/progress", params={"progressToken": token, **params})


def finish(seen, result=DONE):
    event(seen, id=seen.message["id"], result=result)
    seen.chunk(b"")


def respond(seen, result=DONE, headers=()):
    """`result` may be bytes, which are sent as they are."""
    written = result if isinstance(result, bytes) else json.dumps(result).encode()
    body = b'{"jsonrpc":"2.0","id":"%b","result":%b}' % (seen.message["id"].encode(), written)
    seen.answer(200, body, [JSON, *headers])


class ScriptedServer:
    """Set `tool` to a function of the `Seen` call, whose `message` is its decoded body."""

    _numbers = itertools.count()

    def __init__(self, manager):
        self.tool = respond
        self.sessions = set()
        self.calls = []
        self.others = []  # notifications and responses
        manager.app.script = self

    def __call__(self, seen):
        session = seen.header("mcp-session-id")
        seen.message = json.loads(seen.body or "{}")
        method = seen.message.get("method")
        if method == "initialize":
            self.sessions.add(session := f"session-{next(self._numbers)}")
            agreed = {"protocolVersion": "2025-06-18"}
            respond(seen, agreed, [(b"mcp-session-id", session.encode())])
        elif session not in self.sessions:
            seen.answer(404 if session else 400)
        elif seen.method == "DELETE":
            self.sessions.remove(session)
            seen.answer(200, b"")
        elif method == "tools/call":
            self.calls.append(seen)
            self.tool(seen)
        else:
            self.others.append(seen.message)
            seen.answer(202, b"")
