"""Runs the commands of a guide, as its reader would."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIRST, LOCAL, START = "Be your own first customer", "Serve a local process", "Start the manager"
# With the lines that continue it, after a backslash or inside quotes.
_COMMAND = re.compile(r"(?m)^\$ ((?:'[^']*'|\\\n|[^'\n])*\n)")


def blocks(text):
    """Each fenced block's language and text."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)


def replaced(text, replacements):
    examples = "|".join(map(re.escape, replacements))
    return re.sub(examples, lambda found: replacements[found[0]], text)


@contextlib.contextmanager
def free_ports(*examples):
    """What to write in place of each example. They are kept from other tests meanwhile."""
    with contextlib.ExitStack() as stack:
        ports = {}
        for example in examples:
            held = stack.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            ports[example] = str(held.getsockname()[1])
        yield ports


def run_script(script, folder):
    """All that it prints. Every command must succeed."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with (folder / "output").open("wb") as output:
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", f"{script}jobs -p | xargs -r kill; wait\n"],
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
    assert status == 0, printed
    return printed


def follow_page(text, folder):
    """Runs every block in turn. What the page shows must be printed, with anything for `…`."""
    script, shown = "", []
    for language, block in blocks(text):
        if language == "console":
            script += "".join(_COMMAND.findall(block))
            shown += _COMMAND.sub("", block).splitlines()
        elif language == "text":
            shown += block.splitlines()
        else:
            script += {"sh": block, "python": f"python - <<'END'\n{block}END\n"}[language]
    printed = run_script(script, folder)
    assert shown
    remaining = iter(printed.splitlines())
    for line in shown:
        pattern = ".*".join(map(re.escape, line.split("…")))
        found = line == "…" or any(re.fullmatch(pattern, each) for each in remaining)
        assert found, f"{line!r} is not where the page has it, in:\n{printed}"


def follow(title, folder, replacements, between=(LOCAL, START)):
    """What a section of selling.md prints for its calls, and each fee as a tool and its credits.

    `replacements` put the reader's own service in place of the page's example.
    """
    parts = (ROOT / "docs/selling.md").read_text().split("\n## ")
    sections = {part.partition("\n")[0]: [text for _, text in blocks(part)] for part in parts}
    prepare, call = sections[title]
    steps = [*sections[FIRST], prepare, *(block for each in between for block in sections[each])]
    script = "".join(steps) + f"{{\n{call}}} > answers\n"
    with free_ports("8443", "9000") as ports:
        printed = run_script(replaced(script, replacements | ports), folder)
    assert "Charged 5000 credits (£0.005)" in printed, printed
    logged = map(json.loads, (folder / "manager.log").read_text().splitlines())
    fees = [(line["tool"], line["credits"]) for line in logged if line.get("credits")]
    return (folder / "answers").read_text(), fees
