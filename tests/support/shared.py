"""What tests need from outside the project, and what they do where it is absent."""

import os
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared_data(relative):
    """Real manifests, quotes and vectors, which are under their owners' licences."""
    path = SHARED_DATA / relative
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        unavailable(f"../shared/data/{relative} is absent or empty")
    return path


def unavailable(reason):
    """Skips for want of a program, service or data, except in CI, which must have them all."""
    if os.environ.get("TOLLHOUSE_REQUIRE_ALL") or os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason)
    pytest.skip(reason)
