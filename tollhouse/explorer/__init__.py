"""A local page for trying an app's tools, backed by the verifying client."""

from tollhouse.explorer.server import Explorer, start_explorer

__all__ = ["Explorer", "start_explorer"]
