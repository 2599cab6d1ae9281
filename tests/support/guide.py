"""Runs the commands of docs/selling.md, as its reader would."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs/selling.md"
FIRST, LOCAL, START = "Be your own first customer", "Serve a local process", "Start the manager"


def commands():
    """The blocks of each section."""
    sections = (part.partition("\n") for part in GUIDE.read_text().split("\n## ")[1:])
    return {title: re.findall(r"(?s)```sh\n(.*?)```", text) for title, _, text in sections}


def follow(title, folder, replacements, between=(LOCAL, START)):
    """What the section's calls print, and each fee as a tool and its credits.

    `replacements` put the reader's own service in place of the page's example.
    """
    blocks = commands()
    prepare, call = blocks[title]
    steps = [*blocks[FIRST], prepare, *(block for each in between for block in blocks[each])]
    script = "".join(steps) + f"{{\n{call}}} > answers\nkill $(jobs -p); wait\n"
    with contextlib.ExitStack() as stack:
        for port in (":8443", ":9000"):
            held = stack.enter_context(socket.socket())  # which keeps the port from other tests
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            replacements = replacements | {port: f":{held.getsockname()[1]}"}
        examples = "|".join(map(re.escape, replacements))
        script = re.sub(examples, lambda found: replacements[found[0]], script)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with (folder / "output").open("wb") as output:
            shell = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", script],
                cwd=folder,
                env=os.environ | {"PATH": path},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = shell.wait(100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    printed = (folder / "output").read_text()
    assert status == 0 and "Charged 5000 credits (£0.005)" in printed, printed
    logged = map(json.loads, (folder / "manager.log").read_text().splitlines())
    fees = [(line["tool"], line["credits"]) for line in logged if line.get("credits")]
    return (folder / "answers").read_text(), fees
