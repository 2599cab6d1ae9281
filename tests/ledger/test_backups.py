"""The steps of docs/operating.md for backing up a ledger, and what restoring it does."""

import subprocess

from tests.ledger import postgres
from tollhouse import Client
from tollhouse.ledger import Ledger, Puller


def back_up(location, path):
    if "://" in location:
        program = postgres.find_programs() / "pg_dump"
        subprocess.run([program, "--format=custom", f"--file={path}", location], check=True)
    else:
        subprocess.run(["sqlite3", location, f".backup {path}"], check=True)


def restored(location, path, request):
    if "://" not in location:
        return str(path)
    empty = request.getfixturevalue("postgres_server").new_database()
    program = postgres.find_programs() / "pg_restore"
    subprocess.run([program, "--single-transaction", f"--dbname={empty}", path], check=True)
    return empty


def test_a_restored_ledger_undercharges_and_says_by_how_many_fees(
    deploy, location, tmp_path, request
):
    manager = deploy()
    token = manager.operator_token("billing")
    settings = {"ca": manager.ca, "allow_simulated": True, "token": token}

    def settle(ledger):
        puller = Puller(ledger, [manager.management_url], lambda url: Client(url, **settings))
        assert puller.once()[0].error is None

    with Ledger(location) as ledger:
        place = {"manager": manager.management_url, "issuer": manager.issuer.url}
        ledger.register("browser", owner="owner", **place)
        ledger.topup("payer", 20_000, key="order-1")
        manager.pay(), settle(ledger)
        leaked, old_secret = ledger.create_api_key("payer", cap=5000)
        back_up(location, tmp_path / "backup")
        ledger.revoke_api_key(leaked.id, account="payer")
        _, new_secret = ledger.create_api_key("payer", cap=5000)
        ledger.topup("payer", 100_000, key="order-2")
        manager.pay(), manager.pay(), settle(ledger)
    assert manager.pay().charged  # and not yet pulled

    with Ledger(restored(location, tmp_path / "backup", request), create=False) as ledger:
        assert ledger.audit().listed == []
        ledger.topup("payer", 20_000, key="order-1")
        ledger.topup("payer", 100_000, key="order-2")
        settle(ledger)
        assert [(each.kind, each.missing) for each in ledger.incidents()] == [("gap", 2)]
        assert ledger.balance("payer").balance == 120_000 - 2 * 5000
        assert manager.pay(headers={"Authorization": f"Bearer {old_secret}"}).charged
        unknown = manager.pay(headers={"Authorization": f"Bearer {new_secret}"})
        assert unknown.json()["reason"] == "key_unknown"
        assert ledger.audit().listed == []
