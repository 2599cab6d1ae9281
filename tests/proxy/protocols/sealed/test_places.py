"""Both sealed clients place arguments as the manager does, and pay by the method."""

import pytest

from tests.support.placed import CALLS, REFUSED, TOOLS, as_sent


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "cors": {"origins": ["*"]}}


def test_every_place(manager, connect):
    caller = connect()
    assert [caller.call(*call[:2]).charged for call in CALLS] == [call[2] for call in CALLS]
    assert {caller.call(*call).error for call in REFUSED} == {"BadRequest"}
    assert list(map(as_sent, manager.app.requests)) == [call[3:] for call in CALLS]
    assert caller.spent == sum(fee["credits"] for fee in manager.fees())


def test_an_upload_can_be_retried_and_another_method_pays_the_dearest(manager, connect, request):
    caller = connect()
    retried = [caller.call(*CALLS[-1][:2], key=request.node.callspec.id) for _ in range(2)]
    assert [result.replayed for result in retried] == [False, True]
    assert caller.fetch("PUT", "/jobs").charged == 500
