"""The form of keys in a series."""

import pytest

from tollhouse.wire.keys import LAST_NUMBER, new_series, read_series, series_key

HEX = "0123456789abcdef" * 2


@pytest.mark.parametrize("number", [0, 1, 10, LAST_NUMBER])
def test_a_key_is_read_as_it_was_made_and_is_never_the_same(number):
    series = new_series()
    first, second = (series_key(series, number).encode() for _ in range(2))
    assert read_series(first) == read_series(second) == (series.encode(), number)
    assert first != second


@pytest.mark.parametrize(
    "key",
    [
        HEX,
        f"th2.{HEX}.1.{HEX}",
        f"th1_{HEX.upper()}_1_{HEX}",
        f"th1_{HEX[1:]}_1_{HEX}",
        f"th1_{HEX}_1_{HEX}0",
        f"th1_{HEX}_1_{HEX}\n",
        f"th1_{HEX}_1",
        f"th2_{HEX}_1_{HEX}",
        f"th1_{HEX}_1_{HEX[1:]}g",
        f"th1_{HEX}_1_{HEX}_",
        *(
            f"th1_{HEX}_{number}_{HEX}"
            for number in ("", "01", "-1", "1e0", " 1", "\u0661", LAST_NUMBER + 1)
        ),
    ],
)
def test_any_other_key_is_an_ordinary_one(key):
    assert read_series(key.encode()) is None
