import pytest

from tests.support.manager import tool
from tollhouse import Consent

MANIFEST = {
    "tools": [
        tool("browse", 5000) | {"description": "Reads \x1b[31ma page"},
        tool("item", 20, "/items/{id}") | {"method": "GET"},
        tool("gift", 100, price={"free_for": ["wallet"]}),
        tool("free"),
    ]
}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": MANIFEST}


@pytest.fixture
def settings():
    """The arguments of a client that trusts a test's manager and pays up to 5000."""

    def for_manager(manager, **changes):
        consent = Consent(max_price=5000)
        usual = {"ca": manager.ca, "allow_simulated": True, "token": manager.token()}
        return usual | {"consent": consent} | changes

    return for_manager
