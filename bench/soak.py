"""Ten minutes of mixed load. Memory and descriptors should be flat once it has warmed up."""

import argparse
import os
import secrets
import time

from bench.rig import MIB, Door, Rig, family, fresh_keys, print_table, resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    rows, calls = [], 0.0
    with Rig() as rig:
        manager = rig.manager(workers=arguments.workers, tls={"leaf_seconds": 120})
        door, began = Door.of(manager), time.monotonic()
        while len(rows) < arguments.minutes:
            approved = manager.approval(subject=secrets.token_hex(8))
            for path, headers, options in [
                ("/browse", approved, {"paid": True}),
                ("/browse", approved, {"paid": True, "lua": fresh_keys()}),
                ("/browse", approved | {"X-Billing-Receipt": "request"}, {"paid": True}),
                ("/browse", approved | {"Connection": "close"}, {"paid": True}),
                ("/browse", {}, {"refused": True}),
                ("/download", approved, {"paid": True, "body": b""}),
                ("/upload", approved, {"paid": True, "body": bytes(MIB), "connections": 8}),
            ]:
                calls += 2 * rig.wrk(door, path, headers, seconds=2, **options).rate
            if time.monotonic() - began >= 60 * (len(rows) + 1):
                time.sleep(2)  # connections to the app close once idle
                descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in family(door.pid))
                resident = resident_bytes(door.pid) / 1e6
                rows.append([len(rows) + 1, f"{calls:,.0f}", f"{resident:.0f}", descriptors])
    print_table(["Minute", "Calls so far", "Resident MB", "Descriptors"], rows)


if __name__ == "__main__":
    main()
