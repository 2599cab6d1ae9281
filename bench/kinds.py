"""The kinds of priced call, each as a load on one manager that has prepayment on."""

import json
import secrets
from collections.abc import Callable
from functools import cache, partial

from bench.rig import REQUEST_BODY, Door, Rig, Run, fresh_keys, series_keys, taking_turns
from tests.proxy.protocols.sealed.peer import Session, head
from tests.support.api_keys import Key, tell
from tests.support.manager import Manager
from tests.support.mcp import APPROVED, PATH, bearer, tool_call

PLENTY = 10**14
PAYERS = 1000
PLAIN, KEYED = "Priced", "With our client's keys"
RECEIPTS, OVER_MCP = "With receipts", "Over MCP"
MANY_PAYERS, API_KEYS = f"From {PAYERS:,} payers", f"With {PAYERS:,} API keys"
MANY_KEYED = f"With those keys, from {PAYERS:,} payers"
_SESSIONS = 512
# Should the requests run out, the rig fails on the refusals that follow.
_REPLAY = """
local file, requests, sent = io.open("%s", "rb"), {}, 0
for length in file:lines() do requests[#requests + 1] = file:read(tonumber(length)) end
request = function() sent = sent + 1; return requests[sent] or requests[1] end
"""


def prepaid(manager: Manager) -> Manager:
    tell(manager, default=PLENTY)
    return manager


def kinds(
    rig: Rig, manager: Manager, seconds: int, connections: int = 64
) -> dict[str, Callable[[], Run]]:
    approved = manager.approval()
    wrk = partial(rig.wrk, Door.of(manager), seconds=seconds, connections=connections, paid=True)
    plain = partial(wrk, "/browse", approved)

    def warmed(bearers: list[str]) -> list[str]:
        # Each is first verified, and credit borrowed for it.
        plain(lua=taking_turns(bearers), seconds=1)
        return bearers

    @cache
    def payers() -> list[str]:
        return warmed([manager.token(f"payer-{n}") for n in range(PAYERS)])

    @cache
    def api_keys() -> list[str]:
        keys = [Key(PLENTY, f"payer-{n}") for n in range(PAYERS)]
        tell(manager, {key.id: key.figure[key.id] for key in keys}, default=PLENTY)
        return warmed([key.secret for key in keys])

    @cache
    def more_than_can_be_served() -> int:
        return int(seconds * 1e6 / plain().cpu_us)

    def sealed(keyed: bool) -> Run:
        """wrk cannot seal, so it sends requests that were sealed beforehand, each once."""
        sessions = [Session(manager) for _ in range(_SESSIONS)]
        with (path := rig.folder / "sealed").open("wb") as file:
            for number in range(more_than_can_be_served()):
                headers = approved | ({"Idempotency-Key": secrets.token_hex(16)} if keyed else {})
                sent = sessions[number % _SESSIONS].headed(head(headers), body=REQUEST_BODY)
                file.write(b"%d\n%b" % (len(request := sent.encoded()), request))
        return wrk("/browse", {}, lua=_REPLAY % path)

    message = json.dumps(tool_call("browse", json.loads(REQUEST_BODY), APPROVED)).encode()
    over_mcp = bearer(manager) | {"Content-Type": "application/json"}
    return {
        PLAIN: plain,
        MANY_PAYERS: lambda: plain(lua=taking_turns(payers())),
        API_KEYS: lambda: plain(lua=taking_turns(api_keys())),
        KEYED: lambda: plain(lua=series_keys([approved["Authorization"].removeprefix("Bearer ")])),
        MANY_KEYED: lambda: plain(lua=series_keys(payers())),
        "With other idempotency keys": lambda: plain(lua=fresh_keys()),
        RECEIPTS: partial(wrk, "/browse", approved | {"X-Billing-Receipt": "request"}),
        OVER_MCP: partial(wrk, PATH, over_mcp, body=message),
        "Sealed": partial(sealed, False),
        "Sealed, with other idempotency keys": partial(sealed, True),
    }
