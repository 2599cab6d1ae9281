"""Sealed priced calls against plain ones, in one run: `python -m bench.sealed`.

wrk cannot seal, so it replays requests that were sealed beforehand, each once, in turn across many
sessions. Each has a sealed head with its own id, which the manager syncs to disk before dispatch.
"""

import secrets
from collections.abc import Callable

from bench.rig import REQUEST_BODY, Door, Rig, Run, median, print_table
from tests.sealed.peer import Session, head
from tests.support.manager import Manager

ROUNDS = 5
SECONDS = 2
SESSIONS = 256
# wrk sends one request for each connection at a time, so no session's window is overrun.
_REPLAY = """
local file, requests, sent = io.open("%s", "rb"), {}, 0
for length in file:lines() do requests[#requests + 1] = file:read(tonumber(length)) end
request = function() sent = sent + 1; return requests[sent] or requests[1] end
"""


def sealed_run(rig: Rig, manager: Manager, count: int, more: Callable[[], dict[str, str]]) -> Run:
    sessions = [Session(manager) for _ in range(SESSIONS)]
    approval = manager.approval()
    path = rig.folder / "sealed-requests"
    with path.open("wb") as file:
        for number in range(count):
            session = sessions[number % SESSIONS]
            request = session.headed(head(approval | more()), body=REQUEST_BODY).encoded()
            file.write(b"%d\n%b" % (len(request), request))
    return rig.wrk(Door.of(manager), "/browse", {}, seconds=SECONDS, lua=_REPLAY % path, paid=True)


def main() -> None:
    rows = []
    for workers in (1, 2):
        with Rig() as rig:
            manager = rig.manager(workers=workers)
            plain, sealed, keyed = [], [], []
            for _ in range(ROUNDS):
                door, approval = Door.of(manager), manager.approval()
                plain.append(rig.wrk(door, "/browse", approval, seconds=SECONDS, paid=True))
                count = int(2 * SECONDS * max(run.rate for run in plain))
                sealed.append(sealed_run(rig, manager, count, dict))
                with_key = lambda: {"Idempotency-Key": secrets.token_hex(16)}  # noqa: E731
                keyed.append(sealed_run(rig, manager, count, with_key))
        for name, runs in (("plain", plain), ("sealed", sealed), ("sealed, with a key", keyed)):
            run = median(runs)
            ratio = run.rate / median(plain).rate
            rows.append((name, workers, f"{run.rate:,.0f}", f"{ratio:.2f}", f"{run.cpu_us:.0f}"))
    headings = ("Priced call", "Workers on one core", "Calls/s", "Against plain", "CPU µs a call")
    print_table(headings, rows)


if __name__ == "__main__":
    main()
