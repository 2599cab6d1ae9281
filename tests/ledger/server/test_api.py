"""What each operation answers."""

import csv
import gzip
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from fastapi.openapi.models import OpenAPI

from tests.ledger.server.served import refusal
from tollhouse.ledger import StorageError
from tollhouse.ledger.server.sign_in import PageClient
from tollhouse.tokens.roles import BILLING


def day(ago):
    return str(datetime.now(UTC).date() - timedelta(ago))


def test_a_payer_and_an_owner_each_see_their_side(served):
    served.days_ago = 2
    served.bill("/v1/topups", "pay_1", account="ada", credits=100_000, note="Card")
    served.charge("ada", 5000, 5000)
    served.days_ago = 1
    [call] = served.charge("ada", 2000, function="read", usage={"words": 7})
    served.bill("/v1/refunds", call_id=call)
    invoice = served.ledger.invoice("owner", 8000).transaction

    assert served.get("ada").items() >= {"account": "ada", "balance": 90_000}.items()
    spent = [tuple(row.values()) for row in served.get("ada", "/spending")["spending"]]
    assert spent == [
        (day(2), "browser", "browse", 2, 10_000, 0),
        (day(1), "browser", "read", 1, 2000, 2000),
    ]
    assert len(served.get("ada", "/spending", since=day(1))["spending"]) == 1
    last_day = served.get("ada", "/statement", since=day(1))
    assert (last_day["opening"], last_day["closing"]) == (90_000, 90_000)
    assert [(line["kind"], line["usage"]) for line in last_day["lines"]] == [
        ("fee", {"words": 7}),
        ("refund", None),
    ]
    earned = served.get("owner", "/earnings", by="tool")["earnings"]
    assert [(row["tool"], row["earnings"]) for row in earned] == [("browse", 8500), ("read", 0)]
    [issued] = served.get("owner", "/invoices")["invoices"]
    assert (issued["invoice"], issued["credits"], issued["state"]) == (invoice, 8000, "issued")
    assert served.get("owner")["owner"] and not served.get("ada")["owner"]


def test_the_pages_of_a_statement_are_its_csv(served):
    served.ledger.topup("ada", 10**8, note="=cmd()")
    served.charge("ada", *range(1, 5202))
    lines, query = [], {"limit": 1000}
    while (page := served.get("ada", "/statement", **query))["next"]:
        lines += page["lines"]
        query["cursor"] = page["next"]
    lines += page["lines"]
    text = served.ask("ada", "GET", "/statement.csv").text
    opening, *rows, closing = csv.DictReader(io.StringIO(text))
    assert [int(row["balance"]) for row in rows] == [line["balance"] for line in lines]
    assert len(rows) == 5202 and rows[0]["note"] == "'=cmd()"
    assert (int(opening["balance"]), int(closing["balance"])) == (0, served.get("ada")["balance"])
    newest = served.get("ada", "/statement", limit=2, newest_first=True)["lines"]
    assert newest == lines[:-3:-1]


def test_one_with_no_account_reads_empty_answers_and_opens_none(served):
    assert served.get("new").items() >= {"balance": 0, "exists": False}.items()
    for name in ("spending", "earnings", "invoices", "api-keys"):
        assert list(served.get("new", f"/{name}").values()) == [[]]
    assert served.get("new", "/statement")["lines"] == []
    header = served.ask("owner", "GET", "/statement.csv").text.splitlines()[:1]
    assert served.ask("new", "GET", "/statement.csv").text.splitlines() == header
    assert refusal(served.ask("new", "POST", "/api-keys", json={"cap": 1})) == (404, "not_found")
    assert "new" not in served.ledger.balances().accounts


def test_a_key_is_shown_once_and_revoked_once(served):
    served.ledger.topup("ada", 10_000)
    made = served.make_key("ada", cap=6000, apps=["browser"], days=2, name="Agent")
    secret = made.pop("key")
    assert secret.startswith("thk_") and served.get("ada", "/api-keys") == {"api_keys": [made]}
    served.charge("ada", 5000, api_key=made["id"])
    assert served.get("ada", "/statement")["lines"][-1]["api_key"] == made["id"]
    first, again = (served.ask("ada", "DELETE", f"/api-keys/{made['id']}").json() for _ in "12")
    assert first == again and (first["state"], first["spent"]) == ("revoked", 5000)


def test_there_is_an_end_to_making_keys(serve):
    served = serve()
    served.ledger.topup("ada", 1)
    for _ in range(100):
        served.ledger.create_api_key("ada", cap=1)
    answer = served.ask("ada", "POST", "/api-keys", json={"cap": 1})
    assert refusal(answer) == (409, "too_many_keys")


def test_a_webhook_that_is_sent_many_times_pays_once(served):
    def top_up(_, **changes):
        return served.bill("/v1/topups", "pay_1", **{"account": "ada", "credits": 700} | changes)

    with ThreadPoolExecutor(8) as pool:
        answers = [each.json() for each in pool.map(top_up, range(24))]
    [first] = [each for each in answers if not each["repeated"]]
    assert first["opened"] and {each["transaction"] for each in answers} == {first["transaction"]}
    for other in ({"credits": 701}, {"account": "bob"}):
        assert refusal(top_up(0, **other)) == (422, "idempotency_mismatch")
    assert refusal(served.bill("/v1/topups", account="ada", credits=1)) == (400, "bad_request")
    assert served.ledger.balances().accounts == {"ada": 700, "owner": 0}

    # After a restore, a number that the shop has noted may be another payment's.
    noted = {"transaction": first["transaction"], "account": "ada", "credits": 700}
    for other in ({"account": "owner"}, {"credits": 701}, {"transaction": 10**30}):
        assert refusal(served.bill("/v1/reversals", **noted | other)) == (404, "not_found")

    [call] = served.charge("ada", 200)
    for path, body, balance in (
        ("/v1/refunds", {"call_id": call}, 700),
        ("/v1/reversals", noted, 0),
    ):
        done = [served.bill(path, key, **body).json() for key in (path, path, "other", None)]
        assert [each["repeated"] for each in done] == [False, True, True, True]
        assert served.get("ada")["balance"] == balance
    assert refusal(served.bill("/v1/refunds", call_id="0" * 32)) == (404, "not_found")


def test_bad_input_is_refused_with_its_cause_and_moves_nothing(served):
    served.ledger.topup("ada", 1)
    shop = served.issuer.token("ada", [BILLING])
    for body, cause in {
        b"": "JSON",
        b"[]": "object",
        b'{"account":"ada"}': "credits",
        b'{"account":"ada","credits":0}': "credits",
        b'{"account":"ada","credits":-5}': "credits",
        b'{"account":"ada","credits":1.5}': "credits",
        b'{"account":"ada","credits":"5"}': "credits",
        b'{"account":"ada","credits":true}': "credits",
        b'{"account":"ada","credits":%b}' % (b"9" * 30): "credits",
        b'{"account":"ada","credits":1,"credits":9}': "twice",
        b'{"account":"ada","credits":1,"notes":"x"}': "notes",
        b'{"account":" ","credits":1}': "blank",
        b'{"account":"a\\u0000","credits":1}': "NUL",
        b'{"account":"\xff","credits":1}': "JSON",
        b"[" * 30_000: "nested",
    }.items():
        answer = served.send(shop, "POST", "/v1/topups", "k", content=body)
        assert answer.status_code == 400 and cause in answer.json()["error"], body[:60]
    good = b'{"account":"ada","credits":1}'
    for status, more in (
        (413, {"content": good + b" " * 70_000}),
        (415, {"content": gzip.compress(good), "headers": [("Content-Encoding", "gzip")]}),
        (400, {"content": good, "headers": [("Idempotency-Key", "second")]}),
        (400, {"content": good, "params": {"credits": 9}}),
        (400, {"content": good, "key": "k" * 256}),
    ):
        assert served.send(shop, "POST", "/v1/topups", **{"key": "k"} | more).status_code == status
    for path, cause in {
        "/statement?limit=0": "limit",
        "/statement?limit=1001": "limit",
        "/statement?limit=1&limit=2": "twice",
        "/statement?since=yesterday": "since",
        "/statement?cursor=%ff%00": "cursor",
        "/statement.csv?since=2027-02-02&until=2027-02-01": "2027-02-02",
        "/earnings?by=payer": "payer",
        "?account=owner": "account",
    }.items():
        answer = served.ask("ada", "GET", path)
        assert answer.status_code == 400 and cause in answer.json()["error"], path
    for terms in ({"cap": 0}, {"app": ["browser"]}, {"apps": []}, {"days": 10**20}, {"name": "\0"}):
        assert served.ask("ada", "POST", "/api-keys", json={"cap": 1} | terms).status_code == 400
    assert served.get("ada")["balance"] == 1 and served.ledger.api_keys("ada") == []
    assert served.send(shop, "POST", "/v1/topups", "k", content=b"\xef\xbb\xbf" + good).is_success
    for path in ("/statement", "/statement.csv", "/spending", "/earnings"):
        assert served.ask("ada", "GET", f"{path}?since=0001-01-01&until=9999-12-31").is_success
    assert refusal(served.http.get("/v1/accounts")) == (404, "not_found")
    assert refusal(served.http.put("/v1/account")) == (405, "wrong_method")


def test_a_failing_database_is_not_named_and_leaves_no_half_statement(serve, monkeypatch):
    def fail(*_, **__):
        raise StorageError("postgresql://books@10.0.0.5: it went away")

    def fail_late(*_, **__):
        yield "transaction,time\n"
        fail()

    served = serve()
    monkeypatch.setattr(served.ledger, "summary", fail)
    monkeypatch.setattr(served.ledger, "statement_csv", fail_late)
    answer = served.ask("ada", "GET", "")
    assert refusal(answer) == (503, "unavailable") and "10.0.0.5" not in answer.text
    with pytest.raises(httpx.TransportError):
        served.ask("ada", "GET", "/statement.csv")


def test_the_description_is_openapi_and_names_every_route(serve):

    served = serve()
    OpenAPI.model_validate(served.description)
    operations = served.operations()
    assert len({each["operationId"] for *_, each in operations}) == len(operations) == 12
    assert all(each["summary"] for *_, each in operations)
    [key] = served.description["paths"]["/v1/topups"]["post"]["parameters"]
    assert (key["name"], key["required"]) == ("Idempotency-Key", True)


@pytest.mark.parametrize("host", ["id.example:99999", "*", "id.example;sandbox"])
def test_an_issuers_odd_endpoint_stops_only_the_sign_in(serve, issuer, monkeypatch, host):
    endpoints = {"authorization_endpoint": issuer.url, "token_endpoint": f"https://{host}/token"}
    monkeypatch.setattr(issuer, "endpoints", endpoints)
    served = serve(page=PageClient("page"))
    assert refusal(served.http.get("/sign-in.json")) == (503, "unavailable")
    paid = served.bill("/v1/topups", "pay_1", account="ada", credits=5)
    assert paid.is_success and "connect-src 'self';" in paid.headers["Content-Security-Policy"]
