"""Tollhouse: the front door of a confidential VM, for AI tools that charge by the call.

The names here are the client library. They load on first use, so that the manager, which is
part of this package and runs inside the enclave, never imports them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tollhouse.client.public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from tollhouse import cli` asks here too, before it looks for the submodule.
        if name[0].isupper() or name in ("__all__", "verify_bundle"):
            public = importlib.import_module("tollhouse.client.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'tollhouse' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
