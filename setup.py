"""Compiles the path of a call with mypyc, where there is a C compiler. The source is the same."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import chdir
from pathlib import Path

from setuptools import Extension, setup

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["tool"]
WORK = Path("build/mypyc")


def can_compile() -> bool:
    """Tries, since a compiler may lack Python's headers or C's, or be a stub that offers one."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    if not shutil.which(compiler[0]):
        return False
    check = [*compiler, "-I", sysconfig.get_path("include"), "-fsyntax-only", "-xc", "-"]
    return subprocess.run(check, input=b"#include <Python.h>", capture_output=True).returncode == 0


def lay_out_packages() -> None:
    """As they are installed, since mypy cannot follow `package-dir`."""
    # A module left by an earlier build would hide its source, and not fit the new library.
    for stale in (WORK, *WORK.parent.glob("lib.*")):
        shutil.rmtree(stale, ignore_errors=True)
    for package, folder in PROJECT["setuptools"]["package-dir"].items():
        shutil.copytree(folder, WORK / package.replace(".", "/"))
    # The only library whose types shape the code. Any other is Any, whether installed or not.
    msgspec = importlib.util.find_spec("msgspec")
    assert msgspec and msgspec.origin
    shutil.copytree(Path(msgspec.origin).parent, WORK / "libraries/msgspec")


def compiled() -> list[Extension]:
    from mypyc.build import mypycify

    lay_out_packages()
    with chdir(WORK):
        patterns = PROJECT["tollhouse"]["compiled"]
        paths = sorted(str(path) for each in patterns for path in Path("tollhouse").glob(each))
        os.environ["MYPYPATH"] = "libraries"
        options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports"]
        extensions: list[Extension] = mypycify(
            [*options, "--follow-imports=silent", *paths],
            opt_level="2",
            debug_level="0",
            group_name="tollhouse.call_path",
        )
    for extension in extensions:
        extension.sources = [str(WORK / path) for path in extension.sources]
        extension.depends = []
        # Or a newer compiler's new warning would stop an install.
        extension.extra_compile_args = [a for a in extension.extra_compile_args if a != "-Werror"]
        extension.include_dirs = [str(WORK / path) for path in extension.include_dirs]
    return extensions


def wanted() -> bool:
    """An editable install stays pure unless asked, or what was compiled would hide each edit."""
    if choice := os.environ.get("TOLLHOUSE_COMPILE"):
        return choice != "0" and not {"bdist_wheel", "editable_wheel"}.isdisjoint(sys.argv)
    return "bdist_wheel" in sys.argv and can_compile()


setup(ext_modules=compiled() if wanted() else [])
