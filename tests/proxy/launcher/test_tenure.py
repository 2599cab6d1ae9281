import pytest

from tollhouse.proxy.config.loads import Load
from tollhouse.proxy.launcher.tenure import tenure_after

ONE, TWO = "1" * 32, "2" * 32


def load(*owners, app_id=None):
    return Load("browser", owners=owners, app_id=app_id)


@pytest.mark.parametrize(
    ("loads", "same"),
    [
        ([load(), load("ann", app_id=ONE)], True),
        ([load("ann"), load("ann", "bob"), load("bob")], True),
        ([load("ann"), load("amm"), load("ann")], True),
        ([load("ann", app_id=ONE), load("eve", app_id=ONE)], False),
        ([load("ann", app_id=ONE), load("ann", app_id=TWO)], False),
        ([load("ann"), load(), load("eve")], False),
        ([load(), load("ann"), load("eve")], False),
    ],
)
def test_whether_the_last_load_knows_the_callers_of_the_first(loads, same):
    first = last = tenure_after(None, loads[0])
    for each in loads[1:]:
        last = tenure_after(last, each)
    assert (last.began_as == first.began_as) == same
