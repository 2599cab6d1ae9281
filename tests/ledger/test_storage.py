import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.ledger.feeds import event, raw_connection, settle
from tollhouse.ledger import Ledger, LedgerError, schema


def test_the_migrations_build_the_schema_that_the_code_uses(ledger, location):
    with raw_connection(location) as connection:
        options = {"version_table": schema.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_a_later_version_is_refused(ledger, location):
    with raw_connection(location) as connection:
        connection.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(LedgerError, match=r"version 9999.*upgrade Tollhouse"):
        Ledger(location)


def test_another_programs_database_is_left_alone(location):
    with pytest.raises(LedgerError, match="there is no ledger"):
        Ledger(location, create=False)
    with raw_connection(location) as connection:
        connection.exec_driver_sql("CREATE TABLE recipes (name TEXT)")
    with pytest.raises(LedgerError, match="not a ledger"):
        Ledger(location)


def test_first_users_and_writers_can_all_race(location):
    def work(_):
        with Ledger(location) as ledger:
            for number in range(10):
                ledger.topup("once", 1, key=str(number))
                ledger.topup("each", 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    with Ledger(location) as ledger:
        assert ledger.balances().accounts == {"once": 10, "each": 40}
        assert ledger.audit().ok


def test_racing_cash_outs_cannot_take_the_same_earnings(ledger, location):
    ledger.topup("payer", 1000)
    settle(ledger, event(1000))

    def cash_out():
        with Ledger(location) as own:
            own.invoice("owner", 850)

    with ThreadPoolExecutor(4) as threads:
        errors = [each.exception() for each in [threads.submit(cash_out) for _ in range(4)]]
    assert sorted("can cash out 0" in str(error) for error in errors) == [False, True, True, True]
    assert errors.count(None) == 1


def test_racing_refunds_and_reversals_each_happen_once(ledger, location):
    topup = ledger.topup("payer", 1000).transaction
    settle(ledger, fee := event(300))

    def undo(key):
        with Ledger(location) as own:
            refunded = own.refund(fee["call_id"], key=key and f"refund {key}")
            return refunded.repeated, own.reverse(topup, key=key).repeated

    with ThreadPoolExecutor(4) as threads:
        repeated = list(threads.map(undo, ["a", "a", "b", None]))
    assert [each.count(False) for each in zip(*repeated, strict=True)] == [1, 1]
    assert ledger.balances().accounts == {"payer": 0, "owner": 0}


def test_a_report_reads_one_snapshot_and_delays_no_writer(ledger):
    settle(ledger, *(event(1) for _ in range(3)))
    lines = ledger.statement("payer")
    next(lines)
    ledger.topup("payer", 10)
    assert [line.balance for line in lines] == [-2, -3]


def test_a_file_is_private_whatever_its_name(tmp_path):
    path = tmp_path / "50% a?b#c.db"
    with Ledger(path) as ledger:
        ledger.topup("payer", 1)
    assert list(tmp_path.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_bad_location_gets_a_clear_error(tmp_path):
    (tmp_path / "notes").write_text("some text that is no database " * 20)
    for location, message in [
        (tmp_path / "notes", "not a database"),
        (tmp_path, "unable to open"),
        (tmp_path / "absent" / "ledger.db", "No such file"),
        (tmp_path / ("x" * 300), "too long"),
        ("", "needs a file"),
        ("sqlite://", "needs a file"),
        ("mysql://user:secret@host/name", "not mysql"),
        ("postgresql://user:secret@host:port/name", "malformed"),
        (f"postgresql://user:secret@/name?host={tmp_path}&password=secret", "connection"),
    ]:
        with pytest.raises(LedgerError, match=message) as caught:
            Ledger(location)
        assert "secret" not in str(caught.value)
    assert (tmp_path / "notes").read_text().startswith("some text")


def test_postgresql_must_hold_any_name(postgres_server):
    with pytest.raises(LedgerError, match="must be UTF8"):
        Ledger(postgres_server.new_database("ENCODING 'LATIN1' TEMPLATE template0"))


def test_a_ledger_outlives_its_postgresql_connections(postgres_server):
    location = postgres_server.new_database()
    with Ledger(location) as ledger:
        ledger.topup("payer", 1)
        with raw_connection(location) as connection:
            connection.exec_driver_sql(
                "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
                " WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )
        assert ledger.topup("payer", 1).balance == 2
