"""Writes a manifest from what a service already says of itself."""
