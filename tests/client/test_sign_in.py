"""login, logout and client credentials, through the commands, against oidc-provider."""

import asyncio
import contextlib
import json
import re
import stat
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner
from mcp import Client as McpClient
from mcp import StdioServerParameters

from tests.support.manager import eventually, to_toml
from tollhouse import ClientCredentials, Login, SignInFailed
from tollhouse.cli import main
from tollhouse.client.messages import split_url
from tollhouse.client.sign_in.store import Store, Stored
from tollhouse.ledger import Ledger
from tollhouse.tokens.roles import BILLING, MANAGER

TOLLHOUSE = [sys.executable, "-m", "tollhouse"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def manager_options(oidc):
    return {"auth": {"issuer": oidc.url, "pay_scope": "pay"}}


@pytest.fixture
def manager(module_manager):
    module_manager.app.reset()
    return module_manager


@pytest.fixture(autouse=True)
def logins(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "tollhouse" / "logins.json"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def trust(manager):
    return ["--ca", str(manager.ca), "--allow-simulated"]


def call(manager):
    return ["call", f"{manager.url}/browse", "--data={}", "--max-price=5000", *trust(manager)]


def log_in(oidc, subject, *options, abort=False):
    with subprocess.Popen([*TOLLHOUSE, "login", oidc.url, "--scope=pay", *options], **PIPES) as cli:
        line = cli.stderr.readline()
        page = re.fullmatch(r"Open (\S+) and confirm the code \S+\n", line)
        assert page, line
        oidc.sign_in(page[1], subject, abort=abort)
        said = "".join(cli.communicate(timeout=60))
    assert cli.returncode == abort, said
    return said


def age(logins, **changes):
    """Makes the stored token one that has expired. Returns the grant as it was."""
    with Store().changing():
        document = json.loads(logins.read_text())
        grant = document["logins"][0]["grant"]
        spent = {"access_token": "expired", "renew_at": 0, "expires_at": 0}
        document["logins"][0]["grant"] = grant | spent | changes
        logins.write_text(json.dumps(document))
    return grant


def payers(manager, oidc):
    token = oidc.token("operator", [BILLING])
    fees = manager.admin("GET", "/api/v1/api-fees", token=token).json()["api_fees"]
    return [fee["caller_sub"] for fee in fees]


def credentials_file(path, oidc, roles=(), **metadata):
    client_id, secret = oidc.machine(roles, **metadata)
    fields = {"issuer": oidc.url, "client_id": client_id, "client_secret": secret, "scope": "pay"}
    if method := metadata.get("token_endpoint_auth_method"):
        fields["auth_method"] = method
    lines = (f"{name} = {to_toml(value)}\r\n" for name, value in fields.items())
    path.write_text("".join(lines), encoding="utf-8-sig")
    return client_id


def test_a_login_pays_and_renews_until_logout_revokes_it(manager, oidc, logins):
    said = log_in(oidc, "alice", "--for", manager.url)
    assert said == run("login").output == f"Logged in at {oidc.url} as alice, for {manager.url}\n"
    assert {stat.S_IMODE(path.stat().st_mode) for path in logins.parent.iterdir()} == {0o600}
    assert run(*call(manager)).exit_code == 0

    # The provider ends the whole login if it sees a refresh token twice.
    first = age(logins)
    with contextlib.ExitStack() as stack:
        command = [*TOLLHOUSE, *call(manager)]
        calls = [stack.enter_context(subprocess.Popen(command, **PIPES)) for _ in range(3)]
        assert [each.wait(90) for each in calls] == [0] * 3, [each.stderr.read() for each in calls]
    assert age(logins)["refresh_token"] != first["refresh_token"]
    assert manager.pay(
        headers={"Authorization": f"Bearer {run('token', oidc.url).output[:-1]}"}
    ).charged
    assert payers(manager, oidc).count("alice") == 5

    copy = logins.read_text()
    assert run("logout").output == f"Logged out of {oidc.url}\n"
    assert "token" not in logins.read_text()
    assert "not logged in" in run(*call(manager), "--login", oidc.url).output
    logins.write_text(copy)
    age(logins)
    stolen = run(*call(manager))
    assert stolen.exit_code == 1
    assert "invalid_grant" in stolen.output and f"tollhouse login {oidc.url}" in stolen.output


def test_the_token_goes_only_where_the_user_said(manager, oidc):
    log_in(oidc, "bob", "--for", "https://localhost", "--for", manager.management_url)
    refused = run(*call(manager))
    assert refused.exit_code == 1 and "add --login ISSUER" in refused.stderr
    status = ["call", f"{manager.management_url}/api/v1/status"]
    assert "lacks a role" in run(*status, *trust(manager)).output
    assert "bob" not in payers(manager, oidc)
    assert run(*call(manager), "--login", oidc.url).exit_code == 0
    assert "bob" in payers(manager, oidc)


@pytest.mark.parametrize(
    ("url", "covered"),
    [
        ("https://a.apps.example/path", True),
        ("https://A.apps.example.:443", True),
        ("https://apps.example", False),
        ("https://a.b.apps.example", False),
        ("https://a.apps.example:8443", False),
        ("https://a.apps.example.evil.example", False),
        ("https://a.evilapps.example", False),
    ],
)
def test_a_wildcard_covers_one_label(url, covered):
    assert Stored(None, ("*.apps.example",), None).is_for(split_url(url)[0]) == covered


def test_a_running_command_renews_and_stops_at_logout(manager, oidc, logins):
    client_id = oidc.register(token_seconds=3)["client_id"]
    log_in(oidc, "carol", "--for", manager.url, "--client-id", client_id)
    command = [*TOLLHOUSE, "connect", manager.url, "--budget=99999", "--json", *trust(manager)]
    with subprocess.Popen(command, **PIPES) as connect:
        try:
            local = json.loads(connect.stdout.readline())
            key = {"Authorization": f"Bearer {local['api_key']}"}
            assert oidc.http.post(f"{local['url']}/browse", headers=key, json={}).is_success
            expiry = Store().read()[oidc.url].grant.expires_at
            eventually(lambda: time.time() > expiry)
            assert oidc.http.post(f"{local['url']}/browse", headers=key, json={}).is_success
            run("logout", oidc.url)
            assert (
                "not logged in"
                in oidc.http.post(f"{local['url']}/browse", headers=key, json={}).text
            )
        finally:
            connect.terminate()
    assert payers(manager, oidc).count("carol") == 2


async def test_renewals_take_turns_and_outlive_a_cancelled_call(oidc, logins):
    log_in(oidc, "dave")
    age(logins)
    sources = [Login(oidc.url) for _ in range(8)]
    assert len(set(await asyncio.gather(*(source() for source in sources * 4)))) == 1

    before = age(logins)
    cancelled = asyncio.create_task(sources[0]())
    await asyncio.sleep(0)
    cancelled.cancel()
    eventually(lambda: Store().read()[oidc.url].grant.refresh_token != before["refresh_token"])

    # A token that is still good is used although it cannot be renewed.
    age(logins, access_token="good", expires_at=time.time() + 600, refresh_token="refused")
    assert await sources[1]() == "good"

    only_there = split_url("https://tool.example")[0]
    with pytest.raises(SignInFailed, match=r"no longer for tool\.example"):
        Login(oidc.url, only_there)


def test_a_login_that_fails_says_why_and_stores_nothing(oidc, logins):
    assert "access_denied" in log_in(oidc, "erin", abort=True)
    for arguments, said in [
        ([oidc.url, "--client-id", "unknown"], "invalid_client"),
        ([oidc.url + "/"], f'calls itself "{oidc.url}"'),
        (["http://id.example"], "must use https"),
        ([oidc.url, "--for", "https://*.com"], "top-level domain"),
        ([oidc.url, "--for", "tool.example"], "must look like"),
    ]:
        failed = run("login", *arguments)
        assert failed.exit_code and said in failed.output
    assert not logins.exists()


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 2}', "its version is 2"), ('{"vers', "delete it")]
)
def test_a_file_that_cannot_be_read_is_left_alone(manager, oidc, logins, text, said):
    logins.parent.mkdir()
    logins.write_text(text)
    for arguments in (["login", oidc.url], ["logout"], call(manager)):
        assert said in run(*arguments).output
    assert run("tools", manager.url, *trust(manager)).exit_code == 0
    assert logins.read_text() == text


async def test_the_bridge_and_the_puller_use_client_credentials(manager, oidc, tmp_path):
    agent = credentials_file(tmp_path / "agent.toml", oidc)
    options = ["--budget=5000", f"--client-credentials={tmp_path}/agent.toml", *trust(manager)]
    arguments = [*TOLLHOUSE[1:], "mcp", manager.url, *options]
    async with McpClient(StdioServerParameters(command=sys.executable, args=arguments)) as host:
        assert not (await host.call_tool("browse")).is_error

    in_body = {"token_endpoint_auth_method": "client_secret_post"}
    credentials_file(tmp_path / "puller.toml", oidc, [BILLING], **in_body)
    with Ledger(str(tmp_path / "ledger.db"), create=True) as ledger:
        ledger.register("browser", owner="owner", manager=manager.management_url, issuer=oidc.url)
        ledger.topup(agent, 8000)
        options = ["--once", f"--client-credentials={tmp_path}/puller.toml", *trust(manager)]
        settled = run(
            "ledger", f"--db={tmp_path}/ledger.db", "settle", manager.management_url, *options
        )
        assert settled.exit_code == 0, settled.output
        assert ledger.balance(agent).balance == 3000
    token = oidc.token("operator", [MANAGER])
    assert manager.admin("DELETE", "/api/v1/balances", token=token).status < 300


async def test_a_secret_can_be_rotated_and_is_never_shown(oidc, tmp_path):
    path = tmp_path / "service.toml"
    credentials_file(path, oidc, token_seconds=1)
    source = ClientCredentials(path)
    await source()
    path.write_text(re.sub('client_secret = ".*"', 'client_secret = "hunter2"', path.read_text()))
    expiry = time.time() + 1
    eventually(lambda: time.time() > expiry)
    with pytest.raises(SignInFailed, match="invalid_client") as refused:
        await source()
    assert "hunter2" not in str(refused.value)
    path.write_text(path.read_text().replace("client_secret", "clientsecret"))
    with pytest.raises(SignInFailed, match=r"service\.toml: .*unknown field `clientsecret`$"):
        ClientCredentials(path)
