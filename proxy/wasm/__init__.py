"""Wasm apps. Only the child processes, `compiler` and `runner`, import wasmtime."""
