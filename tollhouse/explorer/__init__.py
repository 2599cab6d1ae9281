"""A local page for trying an app's tools, backed by the verifying client."""
