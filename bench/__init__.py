"""Benchmarks. Each module has a `main()`; `python -m bench` runs them in turn."""

import tests.support.bytecode  # noqa: F401  (an installed copy has its bytecode)
