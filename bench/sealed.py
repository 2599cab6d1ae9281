"""Sealed priced calls against plain ones, in one run: `python -m bench.sealed`.

wrk cannot seal, so it replays requests that were sealed beforehand, each once, in turn across many
sessions. Each has a sealed head with an id of its own.
"""

import secrets
from collections import defaultdict

from bench.rig import REQUEST_BODY, Door, Rig, Run, median, print_table
from tests.proxy.protocols.sealed.peer import Session, head
from tests.support.manager import Manager, encode_request

ROUNDS = 3
SECONDS = 2
SESSIONS = 128
# Should the requests run out, the rig fails on the refusals that follow.
_REPLAY = """
local file, requests, sent = io.open("%s", "rb"), {}, 0
for length in file:lines() do requests[#requests + 1] = file:read(tonumber(length)) end
request = function() sent = sent + 1; return requests[sent] or requests[1] end
"""


def replayed(rig: Rig, manager: Manager, count: int, *, sealed: bool, keyed: bool) -> Run:
    sessions = [Session(manager) for _ in range(SESSIONS if sealed else 0)]
    approval = manager.approval()
    path = rig.folder / "requests"
    with path.open("wb") as file:
        for number in range(count):
            headers = approval | ({"Idempotency-Key": secrets.token_hex(16)} if keyed else {})
            if sealed:
                session = sessions[number % SESSIONS]
                request = session.headed(head(headers), body=REQUEST_BODY).encoded()
            else:
                request = encode_request("POST", "/browse", headers, REQUEST_BODY)
            file.write(b"%d\n%b" % (len(request), request))
    return rig.wrk(Door.of(manager), "/browse", {}, seconds=SECONDS, lua=_REPLAY % path, paid=True)


def compare(workers: int) -> list[tuple[object, ...]]:
    runs: defaultdict[tuple[bool, bool], list[Run]] = defaultdict(list)
    with Rig() as rig:
        manager = rig.manager(workers=workers)
        for _ in range(ROUNDS):
            door, approval = Door.of(manager), manager.approval()
            fastest = rig.wrk(door, "/browse", approval, seconds=SECONDS, paid=True)
            runs[False, False].append(fastest)
            count = int(SECONDS * 1.5e6 / fastest.cpu_us)  # more than one core could serve
            for sealed, keyed in ((True, False), (False, True), (True, True)):
                run = replayed(rig, manager, count, sealed=sealed, keyed=keyed)
                runs[sealed, keyed].append(run)
    rows: list[tuple[object, ...]] = []
    for keyed in (False, True):
        plain_run, sealed_run = median(runs[False, keyed]), median(runs[True, keyed])
        rates = f"{plain_run.rate:,.0f}", f"{sealed_run.rate:,.0f}"
        ratio = f"{sealed_run.rate / plain_run.rate:.2f}"
        cpu = f"{plain_run.cpu_us:.0f} and {sealed_run.cpu_us:.0f}"
        rows.append((workers, "yes" if keyed else "no", *rates, ratio, cpu))
    return rows


def main() -> None:
    headings = ("Workers, on one core", "Idempotency-Key", "Plain calls/s", "Sealed calls/s")
    print_table((*headings, "Ratio", "CPU µs a call"), compare(1) + compare(2))


if __name__ == "__main__":
    main()
