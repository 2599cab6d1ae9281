"""A step of the wall clock, either way, causes no second charge and no lasting bad leaf."""

import contextlib
import glob
import os
import ssl
import time

import pytest

from tests.support.manager import eventually
from tests.support.shared import unavailable


@pytest.fixture
def stepping(deploy, tmp_path):
    """A manager, and a function that puts its wall clock so many hours off."""
    if not (found := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        unavailable("this test needs libfaketime")

    def step(hours):
        (tmp_path / "next").write_text(f"{hours:+}h")
        os.replace(tmp_path / "next", tmp_path / "offset")

    # With a true monotonic clock, libfaketime breaks the call that `time.sleep` makes.
    (tmp_path / "sitecustomize.py").write_text(
        "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)"
    )
    step(0)
    settings = (
        f"FAKETIME_TIMESTAMP_FILE={tmp_path}/offset",
        "FAKETIME_NO_CACHE=1",
        f"PYTHONPATH={tmp_path}",
    )
    prefix = "env", f"LD_PRELOAD={found[0]}", "FAKETIME_DONT_FAKE_MONOTONIC=1", *settings
    return deploy(prefix=prefix), step


def has_a_valid_leaf(manager):
    with contextlib.suppress(ssl.SSLCertVerificationError), manager.connect():
        return True
    return False


@pytest.mark.parametrize("hours", [25, -25])
def test_a_step_and_its_correction(stepping, hours):
    manager, step = stepping
    key = {"Idempotency-Key": "k"}
    manager.pay(headers=key)
    step(hours)
    eventually(lambda: not has_a_valid_leaf(manager))
    # What has expired is first looked for at a start.
    manager.restart()
    time.sleep(1)
    step(0)
    eventually(lambda: has_a_valid_leaf(manager))
    assert manager.pay(headers=key).headers["Idempotent-Replayed"] == "true"
    assert len(manager.fees()) == len(manager.app.requests) == 1
