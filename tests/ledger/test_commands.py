import csv
import io
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.ledger.feeds import ISSUER, MANAGER, NOW, OTHER_ISSUER, event, raw_connection, settle
from tollhouse.cli import main
from tollhouse.ledger import Ledger


@pytest.fixture
def run(location):
    def run(*arguments, code=0):
        command = ["ledger", "--db", location, *map(str, arguments)]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


def document(result):
    return json.loads(result.stdout)


def table(result, *columns):
    return [tuple(row[column] for column in columns) for row in document(result)]


def test_balances_in_each_format(ledger, run):
    assert "balance of payer is 1,000,000" in run("topup", "payer", 1_000_000, "--key", "k").stdout
    assert "Already done" in run("topup", "payer", 1_000_000, "--key", "k").stdout
    settle(ledger, event())
    assert document(run("balances", "--json")) == {
        "accounts": {"owner": 4250, "payer": 995_000},
        "platform": 750,
    }
    assert document(run("balances", "--json", "--pockets"))["accounts"]["owner"]["earnings"] == 4250
    assert run("balances").stdout.splitlines() == [
        "KIND      ACCOUNT  BALANCE   CREDIT  EARNINGS  HELD  OVERDRAFT  BLOCKED",
        "account   owner      4,250        0     4,250     0          0  no",
        "account   payer    995,000  995,000         0     0          0  no",
        "platform               750",
    ]
    assert run("balances", "--csv").stdout.splitlines()[2:] == [
        "account,payer,995000,995000,0,0,0,false",
        "platform,,750,,,,,",
    ]
    assert "The books agree" in run("audit").stdout


def test_a_statement_itemises_fees_and_ends_on_the_balance(ledger, run):
    run("register", "search", "--owner", "payer", "--manager", MANAGER, "--issuer", ISSUER)
    run("topup", "payer", 1000, "--note", "by card")
    first, sold = event(100), event(200, "owner", app="search")
    settle(ledger, first, event(70), event(9, app="search"), sold)
    run("refund", first["call_id"])
    run("refund", sold["call_id"])
    bill = document(run("bill", "payer", 5, "--json"))
    run("reverse", bill["transaction"])
    result = run("statement", "payer", "--json")
    assert table(result, "kind", "credits", "balance") == [
        ("topup", 1000, 1000),
        ("fee", -100, 900),
        ("fee", -70, 830),
        ("own_call", 0, 830),
        ("earnings", 170, 1000),
        ("refund", 100, 1100),
        ("earnings_refunded", -170, 930),
        ("bill", -5, 925),
        ("reversal", 5, 930),
    ]
    assert document(result)[0]["note"] == "by card"
    assert table(result, "time", "called", "app", "tool", "call_id")[1] == (
        "2027-01-02T12:00:00Z",
        "2027-01-01T10:00:00Z",
        "browser",
        "browse",
        first["call_id"],
    )
    ends = table(run("statement", "payer", "--json", "--balances"), "kind", "balance")
    assert (ends[0], ends[-1]) == (("opening", 0), ("closing", 930))
    later = run("statement", "payer", "--since", "2999-01-01").stdout.splitlines()[1:]
    assert [line.split() for line in later] == [["opening", "0", "930"], ["closing", "0", "930"]]


def test_earnings_add_up_however_they_are_grouped(ledger, run, location):
    refunded = event(100)
    with Ledger(location, clock=lambda: NOW.timestamp() - 2 * 86_400) as december:
        settle(december, refunded)
    with Ledger(location, clock=lambda: NOW.timestamp() - 86_400) as new_year:
        tools = event(1), event(1, image_digest="new"), event(1, function="fetch")
        settle(new_year, *tools, event(9, "owner"))
    ledger.refund(refunded["call_id"])
    columns = "tool", "day", "calls", "fees", "refunds", "earnings", "platform"
    assert table(run("earnings", "--json"), *columns) == [
        ("browse", "2026-12-31", 1, 100, 0, 85, 15),
        ("browse", "2027-01-01", 2, 2, 0, 1, 1),
        ("browse", "2027-01-02", 0, 0, 100, -85, -15),
        ("fetch", "2027-01-01", 1, 1, 0, 1, 0),
    ]
    assert run("earnings", "--by", "month", "--csv").stdout.splitlines() == [
        "owner,month,calls,fees,refunds,earnings,platform",
        "owner,2026-12,1,100,0,85,15",
        "owner,2027-01,3,3,100,-83,-14",
    ]
    assert run("earnings", "--by", "app", "--csv").stdout.splitlines() == [
        "owner,manager,app,calls,fees,refunds,earnings,platform",
        f"owner,{MANAGER},browser,4,103,100,2,1",
    ]
    day = run("earnings", "--by", "day", "--owner", "owner", "--until", "2026-12-31", "--json")
    assert table(day, "day", "earnings") == [("2026-12-31", 85)]
    assert document(run("earnings", "--owner", "payer", "--json")) == []


def test_invoices_overdrafts_and_parked_events(ledger, run):
    run("topup", "payer", 1000)
    run("overdraft", "payer", 50)
    settle(ledger, event(1000), event(50, app="search"), event(0))
    for ending in ("paid", "void"):
        run(ending, document(run("invoice", "owner", 400, "--json"))["transaction"])
    assert table(run("invoices", "--json"), "credits", "state") == [(400, "paid"), (400, "void")]
    assert table(run("parked", "--json"), "reason") == [("malformed",), ("unregistered_app",)]
    app = "--owner", "owner", "--manager", MANAGER, "--issuer"
    assert "Parked events: 2" in run("register", "search", *app, ISSUER).stderr
    assert f"{OTHER_ISSUER}#SUBJECT" in run("register", "notes", *app, OTHER_ISSUER).stderr
    assert table(run("apps", "--json"), "app") == [("browser",), ("search",), ("notes",)]
    assert document(run("retry", "--json")) == {"settled": 1, "parked": 1}
    run("dismiss", 1)
    assert len(run("parked").stdout.splitlines()) == 1
    assert not ledger.balance("payer").blocked
    settle(ledger, event(seq=10**9))
    assert table(run("incidents", "--json"), "kind")[-1] == ("gap",)


def test_users_text_stays_text(ledger, run):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "\uff1d1", "a\n=1"]
    names += ["\x1b[2J", "\x9b2J", "\u202e", '",=1', "{0}"]
    settle(ledger, *(event(1, name, function=name) for name in names), event(app="\x1b[2J"))
    ledger.topup("owner", 1, note="=cmd|' /C calc'!A0")
    for report in (["balances"], ["earnings"], ["parked"], ["statement", "owner"]):
        for style in ([], ["--json"], ["--csv"]):
            output = run(*report, *style).stdout
            assert output.replace("\n", "").isprintable()
        for row in csv.reader(io.StringIO(output)):
            for cell in (part for whole in row for part in whole.split(";")):
                assert cell == "-1" or not cell.lstrip().startswith(tuple("=+-@\uff1d")), cell
    assert "account,'-1,-1,-1," in run("balances", "--csv").stdout
    assert document(run("balances", "--json"))["accounts"].keys() == {*names, "owner"}


def test_failures_say_why_and_print_no_result(ledger, location, run):
    for arguments, code, message in [
        (["statement", "stranger", "--csv"], 1, "no account 'stranger'"),
        (["topup", "payer", 0], 1, "whole number"),
        (["topup", "payer", "1.5"], 2, "not a valid integer"),
        (["earnings", "--by", "week"], 1, "not 'week'"),
        (["balances", "--json", "--csv"], 2, "not both"),
        (["settle", "http://127.0.0.1", "--once"], 1, "https://"),
        (["settle", "https://127.0.0.1", "--metrics", "port"], 1, "cannot serve metrics"),
    ]:
        result = run(*arguments, code=code)
        assert message in result.stderr and not result.stdout
    with raw_connection(location) as connection:
        connection.exec_driver_sql("UPDATE accounts SET credit = 1")
    assert "credit is 1, but its entries give 0" in run("audit", code=1).stdout
    assert document(run("audit", "--json", code=1))["ok"] is False
    with raw_connection(location) as connection:
        connection.exec_driver_sql("UPDATE accounts SET credit = 0")


def test_a_mistyped_path_passes_no_audit_and_takes_no_fees(run):
    for arguments in (["audit"], ["balances"], ["settle", "https://127.0.0.1", "--once"]):
        assert "there is no ledger" in run(*arguments, code=1).stderr


@pytest.mark.parametrize(
    ("absent", "db", "needs", "extra"),
    [
        ("sqlalchemy", "ledger.db", "the ledger", "ledger"),
        ("alembic", "ledger.db", "the ledger", "ledger"),
        ("psycopg", "postgresql://127.0.0.1/ledger", "PostgreSQL", "postgres"),
    ],
)
def test_without_the_extra_the_command_says_what_to_install(tmp_path, absent, db, needs, extra):
    script = f"import sys; sys.modules['{absent}'] = None; from tollhouse.cli import main; main()"
    command = [sys.executable, "-c", script, "ledger", "--db", db, "topup", "payer", "1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    advice = f"in the Tollhouse checkout, run pip install '.[{extra}]'"
    assert (result.returncode, result.stderr) == (1, f"Error: {needs} needs an extra: {advice}\n")
    assert not list(tmp_path.iterdir())


def test_the_default_overdraft_covers_whoever_has_none_of_their_own(ledger, run):
    run("overdraft", "payer", 50)
    assert "may owe up to 70 credits" in run("overdraft", "--default", 70).stdout
    assert [ledger.balance(name).overdraft for name in ("payer", "owner")] == [50, 70]
    assert "payer may owe up to 70" in run("overdraft", "payer", "--reset").stdout
    for wrong in ([], ["payer"], ["--reset"], ["payer", "--default", 1], ["payer", 1, "--reset"]):
        assert "give ACCOUNT CREDITS" in run("overdraft", *wrong, code=2).stderr
    assert "whole number from 0" in run("overdraft", "--default", -1, code=1).stderr


def test_the_reports_give_a_metered_fees_counts(ledger, run):
    usages = [{"input_tokens": 12, "output_tokens": 40}, {"input_tokens": 1, "events": 2}]
    settle(ledger, *(event(usage=usage) for usage in usages), event())
    assert table(run("statement", "payer", "--json"), "usage") == [
        (usages[0],),
        (usages[1],),
        (None,),
    ]
    assert (
        '"input_tokens=12, output_tokens=40"'
        in run("statement", "payer", "--csv", "--usage").stdout
    )
    assert "input_tokens=13, output_tokens=40, events=2" in run("earnings").stdout
    settle(ledger, event(usage={"=cmd": 1}), event(usage={"a": -1}), event(usage={"a\n": 1}))
    assert table(run("parked", "--json"), "reason") == [("malformed",)] * 3


def test_a_key_is_made_named_in_statements_and_revoked(ledger, run):
    opened = ["opened a new account, 'payer'" in run("topup", "payer", 9).stdout for _ in range(2)]
    assert opened == [True, False]
    result = run("api-key", "create", "payer", "--cap", 7, "--app", "=brwoser", "--json")
    key, secret = (made := document(result))["id"], made["key"]
    assert made.keys() == {"id", "key"} and "No app named '=brwoser'" in result.stderr
    settle(ledger, event(2, api_key=key))
    for style in ([], ["--json"], ["--csv"]):
        for report in (["statement", "payer"], ["api-key", "list"], ["api-key", "list", "payer"]):
            output = run(*report, *style).stdout
            assert key in output and secret not in output
    assert ",7,2,5,'=brwoser," in output
    assert secret not in run("api-key", "revoke", secret, code=1).stderr
    assert run("api-key", "revoke", key).stdout == f"{key} of payer is revoked.\n"
