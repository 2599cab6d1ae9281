"""An API key pays inside the seal, where the gateway cannot take it."""

import pytest

from tests.support.api_keys import issue


@pytest.fixture(scope="module")
def manager_options():
    return {"cors": {"origins": ["*"]}}


def test_a_key_pays_up_to_its_cap(manager, connect):
    key = issue(manager, 5000)
    caller = connect(token=key.secret)
    assert caller.call("browse").charged == 5000
    assert "cap is used up" in caller.call("browse").message
    assert [fee["api_key"] for fee in manager.fees()] == [key.id]
    assert manager.app.requests[0].header("authorization") is None
