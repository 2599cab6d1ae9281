"""Every way to call a tool by name makes one request, and pays that method's price."""

import io
import json

import pytest
from click.testing import CliRunner

from tests.support.explorer import finished
from tests.support.mcp import refusal, result_of
from tests.support.placed import CALLS, MULTIPART, REFUSED, TOOLS, as_sent
from tollhouse import AsyncClient, BadRequest, Client
from tollhouse.cli import main
from tollhouse.explorer.session import Session

each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}}


@pytest.fixture
def client(manager, settings):
    with Client(manager.url, **settings(manager)) as client:
        yield client


@pytest.fixture
def command(manager, tmp_path):
    (tmp_path / "token").write_text(manager.token())
    usual = "--ca", manager.ca, "--allow-simulated", "--token-file", tmp_path / "token"

    def run(target, *more):
        arguments = "call", manager.url + target, *more, *usual, "--max-price", 500
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return run


def check(manager, call):
    name, _, credits, *request = call
    assert [as_sent(seen) for seen in manager.app.requests] == [tuple(request)]
    fees = [(fee["function"], fee["credits"]) for fee in manager.fees()]
    assert fees == ([(name, credits)] if credits else [])


@each_call
def test_the_client(manager, client, call):
    response = client.call(*call[:2], receipt=True)
    assert response.charged == call[2] and (not call[2] or response.bundle)
    check(manager, call)


@each_call
def test_mcp(manager, call):
    result_of(manager, *call[:2], {"tollhouse/billing-approved": f"{call[2]} credits"})
    check(manager, call)


@each_call
def test_the_command(manager, command, call):
    assert command("", "--tool", call[0], "--data", json.dumps(call[1])).exit_code == 0
    check(manager, call)


@each_call
async def test_the_explorer(manager, settings, call):
    async with AsyncClient(manager.url, **settings(manager)) as client, Session(client, None) as it:
        await finished(it, call[0], call[1])
    check(manager, call)


def test_arguments_that_fit_no_place(manager, client):
    for name, arguments in [
        *REFUSED,
        ("upload", {"audio": "data:a\r\nb;base64,AA=="}),
        ("create", {"dry": "x" * 200_000}),
        *(("sign_in", {"scope": [0] * count}) for count in (1001, 200_000)),
    ]:
        with pytest.raises(BadRequest):
            client.call(name, arguments)
        assert refusal(result_of(manager, name, arguments)) == "bad_arguments"
    assert manager.app.requests == []


@pytest.mark.parametrize(
    ("method", "target", "headers", "body", "credits"),
    [
        ("PATCH", "/jobs", {}, b"", 500),
        ("GET", "/jobs?_method=POST", {}, b"", 500),
        ("GET", "/jobs", {"X-HTTP-Method-Override": "POST"}, b"", 500),
        ("GET", "/jobs", {"X_Method_Override": "GET"}, b"", 500),
        ("POST", "/jobs/1", {}, b"text=a", 2),
        ("POST", "/jobs/1", {}, b"text=a&_method=DELETE", 70),
        ("PUT", "/jobs/1.json", {}, b"", 30),
    ],
)
def test_both_sides_give_an_unclear_request_the_dearest_price(
    manager, client, method, target, headers, body, credits
):
    asked = manager.request(method, target, headers, body)
    assert (asked.status, asked.headers["X-Billing-Price"]) == (402, f"{credits} credits")
    assert client.request(method, target, headers=headers, body=body).charged == credits
    assert [seen.body for seen in manager.app.requests] == [body]


def test_head_and_options_reach_no_app_and_only_a_cheap_post_is_read_whole(manager, client):
    assert [manager.request(m, "/jobs").status for m in ("HEAD", "OPTIONS")] == [402, 204]
    with pytest.raises(BadRequest, match="give it whole"):
        client.request("POST", "/jobs/1", body=iter([b"a"]))
    assert manager.app.requests == []
    assert client.request("POST", "/jobs", body=iter([b"a" * 5_000_000])).charged == 500


def test_files_in_each_form_and_a_retry_that_is_not_charged_again(manager, client, tmp_path):
    (path := tmp_path / 'a" b.wav').write_bytes(b"\0\xff")
    first = (path.name, path, "audio/wav")
    for second in (b"hi", io.BytesIO(b"hi")):
        client.call("upload", {"lang": "fr"}, files={"audio": [first, second]}, idempotency_key="k")
    assert len(manager.fees()) == 1
    client.request("POST", "/uploads", form={"lang": "fr"}, files={"audio": [first, b"hi"]})
    assert [as_sent(seen)[2] for seen in manager.app.requests] == [MULTIPART] * 2


def test_files_that_cannot_be_sent(manager, client, tmp_path):
    for name, files, complaint in [
        ("upload", {"audio": "a.wav"}, "bytes, a Path"),
        ("upload", {"audio": tmp_path / "absent"}, "cannot be read"),
        ("upload", {"audio": (b"a",)}, "must be .name, content."),
        ("upload", {"audio": ("a", b"", "a/b\r\nX: y")}, "must look like"),
        ("upload", {"video": b""}, "names audio"),
        ("list", {"audio": b""}, "takes no file"),
    ]:
        with pytest.raises(BadRequest, match=complaint):
            client.call(name, files=files)
    with pytest.raises(BadRequest, match="whole body"):
        client.request("POST", "/uploads", json={}, files={"audio": b""})
    assert manager.app.requests == []


def test_data_at_a_url_follows_the_rules_of_a_call_by_name(manager, command, tmp_path):
    (tmp_path / "a.txt").write_text("hi")
    for target, *more in [
        ("/jobs",),
        ("/jobs", "--data", '{"a": 1, "dry": 1}'),
        ("/jobs?n=1", "--method", "get", "--data", '{"tags": ["red", "blue"]}'),
        ("/jobs/7", "--method", "PUT", "--data", '{"force": true}'),
        ("/files/{path...}?n=1", "--data", '{"path": "a/b"}'),
        ("/uploads", "--file", f"audio={tmp_path}/a.txt"),
    ]:
        assert command(target, *more).exit_code == 0
    *sent, upload = map(as_sent, manager.app.requests)
    assert sent == [
        ("GET /jobs",),
        ("POST /jobs?dry=1", "application/json", {"a": 1}),
        ("GET /jobs?n=1&tags=red&tags=blue",),
        ("PUT /jobs/7?force=true", "application/json", {}),
        ("GET /files/a/b?n=1",),
    ]
    assert b'filename="a.txt"\r\nContent-Type: text/plain\r\n\r\nhi\r\n' in upload[2]


def test_data_that_would_be_lost_is_not_paid_for(manager, command):
    for target, data, complaint in [
        ("/files/a", "[1]", "must be a JSON object"),
        ("/jobs/7", '{"id": 8}', "already in the path"),
    ]:
        result = command(target, "--data", data)
        assert result.exit_code == 1 and complaint in result.stderr
    assert manager.app.requests == []
