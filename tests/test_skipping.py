"""What a developer's machine may skip, CI may not."""

import re
from pathlib import Path

import pytest

from tests.support import shared

SKIPPED, FAILED = pytest.skip.Exception, pytest.fail.Exception


@pytest.fixture(autouse=True)
def data(monkeypatch, tmp_path):
    monkeypatch.setattr(shared, "SHARED_DATA", tmp_path)
    for name in ("CI", "TOLLHOUSE_REQUIRE_ALL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "empty").mkdir()
    (tmp_path / "quotes").mkdir()
    (tmp_path / "quotes" / "real").touch()
    return tmp_path


@pytest.mark.parametrize("wanted", ["absent", "empty", "quotes/absent"])
@pytest.mark.parametrize(
    ("environment", "outcome"),
    [
        ({}, SKIPPED),
        ({"CI": "false"}, SKIPPED),
        ({"CI": "true"}, FAILED),
        ({"CI": "1"}, FAILED),
        ({"TOLLHOUSE_REQUIRE_ALL": "1"}, FAILED),
    ],
)
def test_missing_data_fails_in_ci_and_skips_elsewhere(monkeypatch, wanted, environment, outcome):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # Both are caught, since a skip that got out would pass for success.
    with pytest.raises((SKIPPED, FAILED), match=f"shared/data/{wanted} is absent") as raised:
        shared.shared_data(wanted)
    assert raised.type is outcome


@pytest.mark.parametrize("wanted", ["quotes", "quotes/real"])
def test_data_that_is_there_is_found(monkeypatch, data, wanted):
    monkeypatch.setenv("CI", "true")
    assert shared.shared_data(wanted) == data / wanted


def test_no_test_skips_except_through_unavailable():
    here = Path(__file__)
    skip = re.compile(r"\b(importorskip|skipif|xfail|SkipTest|(pytest|mark)\.skip)\b")
    skipping = {path for path in here.parent.rglob("*.py") if skip.search(path.read_text("utf-8"))}
    assert skipping == {here, Path(shared.__file__)}
