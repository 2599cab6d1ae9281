"""The figures that the ledger works out for a manager."""

import pytest

from tests.ledger.feeds import ISSUER, MANAGER, OTHER_MANAGER, event, settle, update_for
from tollhouse.wire.balances import MAX_FIGURE


def figures(ledger, manager=MANAGER):
    return {payer: n for payer, n in update_for(ledger, manager).spendable.items() if n}


def test_only_what_has_changed_is_sent_again(ledger):
    ledger.topup("a", 5), ledger.topup("b", 5)
    cursor = update_for(ledger).cursor
    assert update_for(ledger, cursor=cursor) is None
    ledger.topup("b", 1)
    update = update_for(ledger, cursor=cursor)
    assert (update.spendable, update.first, update.last) == ({"b": 6}, False, True)


@pytest.mark.parametrize("cursor", ["", "{", "[" * 900, '["a",[1e99,"b"],0,0,null]'])
def test_a_cursor_that_is_not_ours_starts_again(ledger, cursor):
    assert update_for(ledger, cursor=cursor).first


def test_earnings_can_be_spent_once_they_are_funded(ledger):
    ledger.set_overdraft("payer", 1000)
    settle(ledger, event(1000))
    assert figures(ledger) == {}
    ledger.topup("payer", 1000)
    assert figures(ledger) == {"payer": 1000, "owner": 850}
    ledger.invoice("owner", 800)
    assert figures(ledger)["owner"] == 50


def test_a_parked_fee_counts_at_its_own_manager_and_only_once(ledger):
    ledger.register("browser", owner="rival", manager=OTHER_MANAGER, issuer=ISSUER)
    ledger.topup("payer", 100)
    fee, settled = event(30, app="search"), event(1)
    settle(ledger, fee, settled, settled | {"credits": 9}, event(-1))
    settle(ledger, fee)
    assert (figures(ledger), figures(ledger, OTHER_MANAGER)) == ({"payer": 69}, {"payer": 99})
    ledger.register("search", owner="payer", manager=MANAGER, issuer=ISSUER)
    settle(ledger, fee)  # it comes again, and is now the owner's own
    assert figures(ledger) == {"payer": 99}
    ledger.retry()
    assert figures(ledger) == {"payer": 99}


def test_no_figure_or_name_is_past_what_a_manager_takes(ledger):
    long = "x" * 256
    ledger.topup("rich", MAX_FIGURE), ledger.topup("rich", 1), ledger.topup(long, 1)
    settle(ledger, *(event(MAX_FIGURE, "poor", app="search") for _ in range(1100)))
    settle(ledger, event(1, long, app="search"))
    assert figures(ledger) == {"rich": MAX_FIGURE, "poor": -MAX_FIGURE}
