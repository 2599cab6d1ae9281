"""Wasm apps, whose guests run in child processes."""
