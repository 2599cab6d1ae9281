"""What differs where mypyc has compiled the path of a call."""

import ast
import importlib
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tollhouse.runtime import is_compiled

ROOT = Path(__file__).parents[1]
PATTERNS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["tollhouse"]["compiled"]
SOURCES = sorted(path.relative_to(ROOT) for each in PATTERNS for path in ROOT.glob(each))
# Leaving these never waits.
PROMPT_EXITS = re.compile(r"asyncio\.timeout\(|[\w.]+\.turn\(")


def waits_while_handling(source):
    """The lines at which a coroutine or generator may be suspended with an exception in hand."""
    pauses = ast.Await | ast.AsyncFor | ast.AsyncWith | ast.Yield | ast.YieldFrom
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Try):
            for part in (*node.handlers, *node.finalbody):
                yield from (each.lineno for each in ast.walk(part) if isinstance(each, pauses))
        elif isinstance(node, ast.AsyncWith):
            yield from (node.lineno for i in node.items if not PROMPT_EXITS.match(ast.unparse(i)))


def test_compiled_code_never_waits_in_except_or_finally():
    """mypyc keeps the exception in hand for the thread, where Python keeps it for the coroutine.

    So one call would raise another's, or lose its own cancellation. Note it, and wait afterwards.
    """
    found = [f"{p}:{n}" for p in SOURCES for n in waits_while_handling((ROOT / p).read_text())]
    assert not found


@pytest.mark.parametrize(
    "body",
    ["try: a()\n except E: await b()", "try: a()\n finally: await b()", "async with a(): b()"],
)
def test_such_a_wait_is_noticed(body):
    assert list(waits_while_handling(f"async def f():\n {body}"))


def test_every_listed_module_is_compiled_or_none_is():
    assert all(any(ROOT.glob(each)) for each in PATTERNS)
    if asked := os.environ.get("TOLLHOUSE_COMPILE"):
        assert is_compiled() == (asked != "0")
    for path in SOURCES:
        module = importlib.import_module(".".join(("tollhouse", *path.with_suffix("").parts)))
        assert module.__file__.endswith(".so") == is_compiled(), path


def test_the_command_and_the_manager_say_which_build_they_are(manager):
    build = f"{'compiled' if is_compiled() else 'pure Python'}, CPython {platform.python_version()}"
    said = subprocess.check_output([sys.executable, "-m", "tollhouse", "--version"], text=True)
    assert re.fullmatch(rf"tollhouse, version [\d.]+ \({re.escape(build)}\)\n", said)
    assert manager.logged("listening")[0]["build"] == build
