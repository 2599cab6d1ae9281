import pytest

from tests.ledger.feeds import ISSUER, MANAGER, OTHER_ISSUER, OTHER_MANAGER, event, pockets, settle
from tollhouse.ledger import LedgerError


@pytest.fixture
def earned(ledger):
    """A funded fee of 1000, from which the owner has earned 850."""
    ledger.topup("payer", 1000)
    settle(ledger, fee := event(1000))
    return fee["call_id"]


def test_every_transfer_happens_once_under_its_key(ledger, earned):
    first, second = ledger.invoice("owner", 1), ledger.invoice("owner", 1)
    mistake = ledger.topup("payer", 7)
    for number, (transfer, *arguments) in enumerate(
        [
            (ledger.topup, "payer", 10),
            (ledger.bill, "owner", 10),
            (ledger.invoice, "owner", 838),
            (ledger.pay_invoice, first.transaction),
            (ledger.void_invoice, second.transaction),
            (ledger.reverse, mistake.transaction),
            (ledger.refund, earned),
        ]
    ):
        done = transfer(*arguments, key=f"key {number}")
        before = ledger.balances()
        again = transfer(*arguments, key=f"key {number}")
        assert (done.repeated, again.repeated, again.transaction) == (False, True, done.transaction)
        assert ledger.balances() == before


def test_a_key_used_for_something_else_is_refused(ledger):
    settle(ledger, one := event(), other := event())
    ledger.topup("payer", 10, key="key")
    ledger.refund(one["call_id"], key="refund")
    before = ledger.balances()
    for attempt in (
        lambda: ledger.topup("payer", 11, key="key"),
        lambda: ledger.topup("stranger", 10, key="key"),
        lambda: ledger.bill("payer", 10, key="key"),
        lambda: ledger.refund(other["call_id"], key="refund"),
    ):
        with pytest.raises(LedgerError, match="used for something else"):
            attempt()
    assert ledger.balances() == before


def test_a_fee_is_refunded_once_whatever_the_key(ledger, earned):
    assert not ledger.refund(earned).repeated
    assert ledger.refund(earned).repeated and ledger.refund(earned, key="new").repeated
    assert ledger.balances().accounts == {"payer": 1000, "owner": 0}


def test_bad_arguments_are_refused_and_change_nothing(ledger, earned):
    before = ledger.balances()
    attempts = [(ledger.topup, "payer", bad) for bad in (0, -1, 1.0, True, "1", 2**53)]
    attempts += [(ledger.topup, bad, 1) for bad in ("", " ", "a\0", "\udcff", "x" * 3000)]
    attempts += [(ledger.refund, bad) for bad in ("", "00" * 16, earned + "0")]
    attempts += [(ledger.pay_invoice, bad) for bad in (0, 1, 99, 2**70)]
    attempts += [(ledger.bill, "stranger", 1), (ledger.invoice, "stranger", 1)]
    attempts += [(ledger.reverse, 2), (ledger.set_overdraft, "payer", -1)]
    for operation, *arguments in attempts:
        with pytest.raises(LedgerError):
            operation(*arguments)
    with pytest.raises(LedgerError, match="key is blank"):
        ledger.topup("payer", 1, key="")
    for manager, issuer in [("http://a", ISSUER), ("https://a/x", ISSUER), (MANAGER, "id.example")]:
        with pytest.raises(LedgerError, match="URL"):
            ledger.register("search", owner="stranger", manager=manager, issuer=issuer)
    assert ledger.balances() == before


def test_a_bill_takes_earnings_then_credit_then_leaves_a_debt(ledger, earned):
    ledger.topup("owner", 100)
    for credits, left in [(800, (100, 50, 0)), (100, (50, 0, 0)), (80, (-30, 0, 0))]:
        ledger.bill("owner", credits)
        assert pockets(ledger, "owner") == left
    assert ledger.balances().platform == 150 + 980
    assert ledger.blocklist(MANAGER).payers == ["owner"]


def test_a_fee_takes_credit_then_earnings(ledger, earned):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    ledger.topup("owner", 100)
    settle(ledger, event(300, "owner", app="search"))
    assert (pockets(ledger, "owner"), pockets(ledger, "rival")) == ((0, 650, 0), (0, 255, 0))


def test_only_earnings_are_cashed_out_and_an_invoice_ends_once(ledger, earned):
    ledger.topup("owner", 10_000)
    with pytest.raises(LedgerError, match="can cash out 850"):
        ledger.invoice("owner", 851)
    paid, void, _ = (ledger.invoice("owner", credits).transaction for credits in (500, 300, 50))
    with pytest.raises(LedgerError, match="can cash out 0"):
        ledger.invoice("owner", 1)
    ledger.pay_invoice(paid)
    ledger.void_invoice(void)
    with pytest.raises(LedgerError, match="already paid"):
        ledger.void_invoice(paid)
    with pytest.raises(LedgerError, match="already void"):
        ledger.pay_invoice(void)
    assert ledger.void_invoice(void).repeated
    assert pockets(ledger, "owner") == (10_000, 300, 0)
    assert [each.state for each in ledger.invoices()] == ["paid", "void", "issued"]


def test_unfunded_earnings_cannot_be_cashed_offset_or_spent(ledger):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    ledger.topup("payer", 200)
    settle(ledger, event(1000))
    assert pockets(ledger, "owner") == (0, 170, 680)
    with pytest.raises(LedgerError, match="can cash out 170"):
        ledger.invoice("owner", 171)
    ledger.bill("owner", 200)
    assert pockets(ledger, "owner") == (-30, 0, 680)
    settle(ledger, event(100, "owner", app="search"))
    assert pockets(ledger, "rival") == (0, 0, 85)
    assert ledger.blocklist(MANAGER).payers == ["owner", "payer"]

    ledger.topup("payer", 800)
    assert (pockets(ledger, "owner"), pockets(ledger, "rival")) == ((0, 550, 0), (0, 85, 0))
    assert ledger.blocklist(MANAGER).payers == []


def test_an_overdraft_funds_nothing(ledger):
    ledger.set_overdraft("payer", 5000)
    settle(ledger, event(5000))
    assert (pockets(ledger, "owner"), ledger.blocklist(MANAGER).payers) == ((0, 0, 4250), [])
    settle(ledger, event(1))
    assert ledger.blocklist(MANAGER).payers == ["payer"]


def test_two_empty_accounts_calling_each_other_mint_nothing(ledger):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    settle(ledger, event(10**12, "rival"), event(10**12, "owner", app="search"))
    assert pockets(ledger, "owner") == pockets(ledger, "rival") == (-(10**12), 0, 85 * 10**10)
    ledger.topup("owner", 10**9)
    assert ledger.balance("owner").earnings == ledger.balance("rival").earnings == 0


def test_debts_are_repaid_oldest_first(ledger):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    settle(ledger, event(100, app="search"))
    settle(ledger, event(100))
    ledger.topup("payer", 120)
    assert (pockets(ledger, "rival"), pockets(ledger, "owner")) == ((0, 85, 0), (0, 17, 68))


def test_refunding_an_unfunded_fee_funds_no_other(ledger):
    ledger.register("search", owner="rival", manager=MANAGER, issuer=ISSUER)
    settle(ledger, event(100, app="search"), fee := event(100))
    ledger.refund(fee["call_id"])
    assert (pockets(ledger, "rival"), pockets(ledger, "owner")) == ((0, 0, 85), (0, 0, 0))


def test_a_refund_after_a_cash_out_leaves_the_owner_in_debt(ledger, earned):
    ledger.pay_invoice(ledger.invoice("owner", 850).transaction)
    ledger.refund(earned)
    assert (pockets(ledger, "payer"), pockets(ledger, "owner")) == ((1000, 0, 0), (-850, 0, 0))
    settle(ledger, event(1000))
    assert pockets(ledger, "owner") == (0, 0, 0)


def test_a_reversal_puts_back_what_a_mistake_moved(ledger, earned):
    ledger.topup("owner", 100)
    before = ledger.balances()
    for mistake in (ledger.bill, ledger.topup):
        number = mistake("owner", 2000).transaction
        ledger.reverse(number)
        assert ledger.reverse(number).repeated
        assert ledger.balances() == before
    ledger.reverse(1)
    assert pockets(ledger, "payer") == (-1000, 0, 0)


def test_a_manager_hears_only_of_its_own_issuers_subjects(ledger):
    owner = f"{OTHER_ISSUER}#author"
    ledger.register("search", owner=owner, manager=OTHER_MANAGER, issuer=OTHER_ISSUER)
    ledger.register("notes", owner="owner", manager=OTHER_MANAGER, issuer=OTHER_ISSUER)
    settle(ledger, event(payer="here"), event(payer="https://a#b"))
    settle(ledger, event(payer="there", app="search", issuer=OTHER_ISSUER), manager=OTHER_MANAGER)
    here, there = ledger.blocklist(MANAGER), ledger.blocklist(OTHER_MANAGER)
    assert (here.payers, here.owners) == (["here", "https://a#b"], {"browser": "owner"})
    assert (there.payers, there.owners) == (["there"], {"search": "author"})
