"""Benchmarks. Each module has a `main()`; `python -m bench` runs them in turn."""
