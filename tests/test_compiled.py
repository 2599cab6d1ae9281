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
TEXTS = {path: (ROOT / path).read_text() for path in SOURCES}
PROTOCOLS = set(re.findall(r"class (\w+)\(.*Protocol", "".join(TEXTS.values())))
# Leaving these never waits.
PROMPT_EXITS = re.compile(r"asyncio\.timeout\(|[\w.]+\.turn\(")


def waits_with_an_exception_in_hand(tree):
    """mypyc keeps that exception for the thread, where Python keeps it for the coroutine.

    So one call would raise another's, or lose its own cancellation. Note it, and wait afterwards.
    """
    pauses = ast.Await | ast.AsyncFor | ast.AsyncWith | ast.Yield | ast.YieldFrom
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            for part in (*node.handlers, *node.finalbody):
                yield from (each for each in ast.walk(part) if isinstance(each, pauses))
        elif isinstance(node, ast.AsyncWith):
            yield from (node for each in node.items if not PROMPT_EXITS.match(ast.unparse(each)))


def one_name_for_two_kinds_of_exception(tree):
    """mypyc gives the name the first one's type, so catching the second raises TypeError."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            kinds = {}
            for node in ast.walk(function):
                if isinstance(node, ast.ExceptHandler) and node.name:
                    kind = ast.unparse(node.type)
                    if kinds.setdefault(node.name, kind) != kind:
                        yield node


def none_as_a_class_default_for_several_types(tree):
    """mypyc drops it, and takes a Protocol for two types. Set it in `__init__`."""
    for owner in ast.walk(tree):
        if isinstance(owner, ast.ClassDef) and not ast.unparse(owner).startswith("@dataclass"):
            for node in owner.body:
                if isinstance(node, ast.AnnAssign) and ast.unparse(node).endswith(" = None"):
                    kinds = set(ast.unparse(node.annotation).split(" | ")) - {"None"}
                    if len(kinds) > 1 or kinds & PROTOCOLS:
                        yield node


@pytest.mark.parametrize(
    ("find", "example"),
    [
        (waits_with_an_exception_in_hand, "try: a()\n except E: await b()"),
        (waits_with_an_exception_in_hand, "try: a()\n finally: await b()"),
        (waits_with_an_exception_in_hand, "async with a(): b()"),
        (one_name_for_two_kinds_of_exception, "try: a()\n except E as e: 1\n except F as e: 2"),
        (none_as_a_class_default_for_several_types, "class A: b: Reply | None = None"),
    ],
)
def test_compiled_code_avoids_what_mypyc_gets_wrong(find, example):
    assert list(find(ast.parse(f"async def f():\n {example}")))
    trees = {path: ast.parse(text) for path, text in TEXTS.items()}
    found = [f"{path}:{node.lineno}" for path, tree in trees.items() for node in find(tree)]
    assert not found, find.__doc__


def test_compiled_code_defines_no_struct():
    """mypyc leaves only the outer type of each field, so msgspec would check less of it."""
    assert not [p for p in SOURCES if re.search(r"^class .*Struct", (ROOT / p).read_text(), re.M)]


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
