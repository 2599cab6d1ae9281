"""Both sealed clients, with a price by the token."""

import threading

import pytest

from tests.proxy.protocols.sealed.peer import pin_of
from tests.support.manager import tool
from tests.support.metered import CHAT, FEE, REPORT, answering, counts, streaming

CHOICES = [tool(name, n, "/pick", when={"/model": name}) for name, n in (("s", 10), ("l", 900))]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": [CHAT, *CHOICES]}, "cors": {"origins": ["*"]}}


def test_the_budget_ends_at_the_real_fees(manager, connect):
    assert connect(max_price=49_999).call("chat").error == "ConsentRefused"
    caller = connect(max_price=None, budget=60_000)
    manager.app.script = answering()
    assert caller.call("chat").charged == FEE
    manager.app.script = answering({"text": "x" * 2_000_000, **REPORT})
    assert caller.call("chat").status == 200
    assert [caller.call(name).charged for name in ("s", "l")] == [10, 900]
    assert caller.call("s", {"model": "l"}).error == "BadRequest"
    assert caller.spent == sum(fee["credits"] for fee in manager.fees()) == 2 * FEE + 910


def test_a_page_learns_a_streams_fee_at_its_end(manager, gateway, page):
    manager.app.script = streaming(go_on := threading.Event())
    begin = """async ([url, pin, token]) => {
      window.client = new sealed.SealedClient(url, pin, { token, budget: 1e6 });
      window.answer = await client.call("chat");
      return [answer.pending, client.spent];
    }"""
    assert page.evaluate(begin, [gateway.url, pin_of(manager), manager.token()]) == [True, 50_000]
    go_on.set()
    end = "async () => { await answer.text(); return [answer.charged, answer.usage, client.spent] }"
    assert page.evaluate(end) == [FEE, counts(11), FEE]
