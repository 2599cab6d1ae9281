"""Costly messages to one app do not hold up another's."""

import contextlib
import json

from tests.support.crowds import with_other_app
from tests.support.manager import encode_request, eventually, read_response
from tests.support.mcp import PATH, tool_call


def test_an_app_goes_ahead_of_a_crowd_at_another(deploy):
    manager = with_other_app(deploy)
    hosts = ["localhost"] * 30 + ["other.test"]
    with contextlib.ExitStack() as stack:
        socks = []
        for number, host in enumerate(hosts):
            socks.append(stack.enter_context(manager.connect(host, f"127.0.1.{number + 1}")))
            call = tool_call("free", {"host": host, "v": [{"": {}}] * 10_000})
            body = json.dumps(call).encode()
            socks[-1].sendall(encode_request("POST", PATH, {}, body, host)[:-1])
        eventually(manager.has_read_everything)
        for sock in socks:
            sock.sendall(b"}")
        assert all(read_response(sock).status == 200 for sock in socks)
    order = [json.loads(seen.body)["host"] for seen in manager.app.requests]
    assert order.index("other.test") < 15
