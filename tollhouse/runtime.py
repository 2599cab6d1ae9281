"""Which build of Tollhouse this is, and what runs it."""

import importlib.util
import platform


def is_compiled() -> bool:
    """setup.py puts all that it compiles into this one library."""
    return importlib.util.find_spec("tollhouse.call_path__mypyc") is not None


def describe_runtime() -> str:
    build = "compiled" if is_compiled() else "pure Python"
    return f"{build}, {platform.python_implementation()} {platform.python_version()}"
