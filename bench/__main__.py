"""Runs the benchmarks that are named, or else those that need no Docker engine and end soon."""

import subprocess
import sys

USUAL = (
    "front_door",
    "hub",
    "streams",
    "metering",
    "mcp",
    "connect",
    "wasm",
    "attestation",
    "client",
    "commands",
    "floods",
    "ledger",
    "prepayment",
)

failed = []
for name in sys.argv[1:] or USUAL:
    print(f"## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"bench.{name}"], check=False).returncode:
        failed.append(name)
if failed:
    sys.exit(f"failed: {', '.join(failed)}")
