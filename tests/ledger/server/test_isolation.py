"""No subject can read or change another's account. Each test walks the API's own description."""

import base64
import json
import random
import time
from urllib.parse import quote

import pytest

from tests.ledger import feeds
from tests.ledger.server.served import refusal
from tollhouse.demo.issuer import Issuer
from tollhouse.tokens.roles import BILLING, MANAGER, MONITORING

VICTIM = "victim"
GOOD_VALUES = {"cap": 5, "credits": 5}


@pytest.fixture
def secrets(served):
    """Gives the victim some of everything, and returns what only the victim may know."""
    ledger = served.ledger
    served.register("private-app", VICTIM)
    topup = ledger.topup(VICTIM, 918_273_645, key="private-payment", note="private-note")
    ledger.topup("customer", 10**9)
    key = served.make_key(VICTIM, cap=564_738_291, name="private-key")
    calls = served.charge(VICTIM, 7_654_321, 5, api_key=key["id"])
    served.charge("customer", 86_421_357, app="private-app", function="private-tool")
    ledger.invoice(VICTIM, 13_572_468, note="private-invoice")
    cursor = served.get(VICTIM, "/statement", limit=1)["next"]
    figures = [918_273_645, 564_738_291, 7_654_321, 86_421_357, 13_572_468]
    figures.append(ledger.balance(VICTIM).balance)
    handles = [VICTIM, key["id"], key["key"], calls[0], cursor, topup.transaction]
    return {"handles": handles, "text": ["private-", key["id"], *calls, *map(str, figures)]}


def everything_of(served, subject):
    reads = [path for method, path, _ in served.operations() if method == "GET"]
    return [served.send(served.issuer.token(subject), "GET", path).text for path in reads]


def inputs_of(served, operation):
    """The names that it takes, and whether each is required."""
    if "requestBody" not in operation:
        return {each["name"]: each["required"] for each in operation["parameters"]}
    name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    schema = served.description["components"]["schemas"][name.rpartition("/")[2]]
    return {each: each in schema["required"] for each in schema["properties"]}


def attempt(served, token, method, path, operation, **given):
    required = [name for name, needed in inputs_of(served, operation).items() if needed]
    values = {name: GOOD_VALUES.get(name, VICTIM) for name in required} | given
    if "{id}" in path:
        path = path.replace("{id}", quote(str(values.pop("id")), safe=""))
    posing = [(name, VICTIM) for name in ("X-Forwarded-User", "X-Tollhouse-Caller", "X-App-Auth")]
    content = {"json" if method == "POST" else "params": values}
    return served.send(token, method, path, "private-payment", posing, **content)


def assert_tells_nothing(answer, secrets, sent=""):
    said = answer.text.replace(str(sent), "") if answer.is_error else answer.text
    assert not [each for each in secrets["text"] if each in said], answer.request.url


def test_no_input_reaches_another_account(served, secrets):
    served.register("mallorys-app", "mallory")
    served.ledger.topup("mallory", 100)
    served.charge("mallory", 1, 2, 3)
    before = everything_of(served, VICTIM)
    assert all(any(each in text for text in before) for each in secrets["text"])
    token = served.issuer.token("mallory", [MANAGER, MONITORING])
    for method, path, operation in served.operations():
        tries = [(name, VICTIM) for name in ("account", "owner", "sub")]
        tries += [(n, value) for n in inputs_of(served, operation) for value in secrets["handles"]]
        for name, value in [*tries, ("", None)]:
            given = {name: value} if name else {}
            answer = attempt(served, token, method, path, operation, **given)
            if name not in ("name", "apps"):  # a key's own label is echoed
                assert_tells_nothing(answer, secrets, value)
            if name == "name" and answer.is_success:
                assert answer.json()["account"] == "mallory"
            if not path.startswith("/v1/account"):
                assert refusal(answer) == (403, "role_missing")
    assert everything_of(served, VICTIM) == before and served.get("mallory")["balance"] == 94


def test_a_forged_cursor_reads_only_its_senders_lines(served, secrets):
    served.ledger.topup("mallory", 100)
    served.charge("mallory", 1, 2, 3)
    cursor = served.get("mallory", "/statement", limit=1)["next"]
    fields, seeded = json.loads(base64.urlsafe_b64decode(cursor + "==")), random.Random(16)

    def forged(value):
        if isinstance(value, list):
            return list(map(forged, value))
        return seeded.choice([0, 1, 2, 3, 9, 2**62]) if isinstance(value, int) else value

    seen = set()
    for _ in range(60):
        text = base64.urlsafe_b64encode(json.dumps(forged(fields)).encode()).decode()
        answer = served.ask("mallory", "GET", "/statement", params={"cursor": text})
        assert_tells_nothing(answer, secrets)
        seen |= {line["credits"] for line in answer.json().get("lines", [])}
    assert seen == {100, -1, -2, -3}


def test_anothers_key_is_as_absent_as_none(served, secrets):
    theirs, nobodys = secrets["handles"][1], "key_" + "0" * 16
    one, other = (served.ask("owner", "DELETE", f"/api-keys/{each}") for each in (theirs, nobodys))
    assert one.status_code == 404 and one.text.replace(theirs, nobodys) == other.text


def test_no_odd_subject_is_another_account(served, secrets):
    elsewhere = {"manager": feeds.OTHER_MANAGER, "issuer": feeds.OTHER_ISSUER}
    served.ledger.register("abroad", owner=f"{feeds.OTHER_ISSUER}#owner", **elsewhere)
    served.ledger.topup(f"{feeds.OTHER_ISSUER}#{VICTIM}", 918_273_645)
    before = served.ledger.balances(), everything_of(served, VICTIM)
    subjects = ["platform", "house", "outside", "invoiced", "0", "2", "None", "null", "*", "%"]
    subjects += ["Victim", "v_ctim", "v\u0456ctim", "victim' OR '1'='1", "../victim", "victim#"]
    subjects += [f"{issuer}#{VICTIM}" for issuer in (feeds.OTHER_ISSUER, served.issuer.url)]
    for subject in subjects:
        assert served.get(subject).items() >= {"balance": 0, "exists": False}.items(), subject
        for each in served.operations():
            given = {"id": secrets["handles"][1]} if "{id}" in each[1] else {}
            answer = attempt(served, served.issuer.token(subject), *each, **given)
            assert_tells_nothing(answer, secrets, given.get("id", ""))
            assert each[0] == "GET" or answer.is_error
    assert (served.ledger.balances(), everything_of(served, VICTIM)) == before


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_only_a_platform_token_opens_any_operation(served, secrets):
    issuer = served.issuer
    forger = Issuer(issuer.url)
    forger.key_id = issuer.key_id
    agent = {"act": {"client_id": "agent"}, "typ": "at+jwt"}
    tokens = [
        None,
        secrets["handles"][2],  # the victim's own API key
        forger.token(VICTIM, [BILLING]),
        issuer.token(VICTIM, aud="app:" + "0" * 32, **agent),
        issuer.token(VICTIM, [BILLING], aud="https://browser.example/mcp"),
        issuer.token(VICTIM, [BILLING], aud=None),
        issuer.token(VICTIM, [BILLING], exp=int(time.time()) - 1),
        issuer.token(VICTIM, [BILLING], iss=feeds.OTHER_ISSUER),
        *(issuer.token(odd, [BILLING]) for odd in (None, "", "victim ", "victim\0", ["victim"])),
    ]
    before = everything_of(served, VICTIM)
    for each in served.operations():
        for token in tokens:
            answer = attempt(served, token, *each)
            assert refusal(answer) == (401, "bad_token"), (token, each[1])
            assert answer.headers["WWW-Authenticate"] == "Bearer"
    second = [("Authorization", f"Bearer {issuer.token(VICTIM)}")]
    assert served.ask("mallory", "GET", "", headers=second).status_code == 400
    assert everything_of(served, VICTIM) == before


def test_a_token_that_may_not_pay_makes_no_key_but_can_revoke_one(serve):
    served = serve(rules={"pay_scope": "pay"})
    reader, payer = (served.issuer.token("owner", scope=each) for each in ("openid", "openid pay"))
    keys = "/v1/account/api-keys"
    assert refusal(served.send(reader, "POST", keys, json={"cap": 1})) == (403, "scope_missing")
    made = served.send(payer, "POST", keys, json={"cap": 1}).json()
    assert served.send(reader, "DELETE", f"{keys}/{made['id']}").json()["state"] == "revoked"
