"""Sealed sessions: calls that cross a TLS-terminating gateway encrypted end to end."""
