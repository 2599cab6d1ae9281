"""attest, tools, call and receipt, against a real manager."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from tests.support.api_keys import Key, tell
from tests.support.manager import eventually
from tollhouse import Client, PaymentRefused, Policy, TdxPin
from tollhouse.cli import main


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.fixture
def trusting(manager, tmp_path):
    (tmp_path / "token").write_text(manager.token() + "\n")
    return "--ca", manager.ca, "--allow-simulated", "--token-file", tmp_path / "token"


def test_attest_shows_every_check_and_what_it_saw_even_on_failure(manager, trusting):
    passed, failed = (
        run("attest", manager.url, *trusting),
        run("attest", manager.url, "--ca", manager.ca),
    )
    assert (passed.exit_code, failed.exit_code) == (0, 1)
    for result in (passed, failed):
        assert re.findall(r"(?m)^ ?(\d+)  ", result.stdout) == [str(n) for n in range(1, 13)]
        assert re.search(r"mrtd +[0-9a-f]{96}\n", result.stdout)
    assert "check 2 (evidence signature) failed" in failed.stderr
    document = json.loads(run("attest", manager.management_url, *trusting, "--json").stdout)
    assert (document["verified"], document["simulated"], document["profile"]) == (True, True, "dev")


def test_a_saved_policy_replaces_the_ca_and_pins_the_image(manager, tmp_path):
    path = tmp_path / "policy.toml"
    assert run("attest", manager.url, "--save-policy", path).exit_code == 1
    assert not path.exists()
    assert run("attest", manager.url, "--save-policy", path, "--allow-simulated").exit_code == 0
    pinned = ("--policy", path, "--allow-simulated")
    assert run("call", f"{manager.url}/free", *pinned).exit_code == 0
    [digest] = Policy.load(path).image_digests
    path.write_text(path.read_text().replace(digest, "sha256:" + "0" * 64))
    refused = run("attest", manager.url, *pinned, "--save-policy", tmp_path / "other")
    assert (refused.exit_code, (tmp_path / "other").exists()) == (1, False)
    assert f"found {digest}" in refused.stderr


def test_tools_lists_attested_prices_as_plain_text(manager, trusting):
    listed = run("tools", manager.url, *trusting, color=True).stdout
    assert re.search(r"browse +POST /browse +5000 credits \(£0.005\) +public +Reads \\x1b", listed)
    tools = json.loads(run("tools", manager.url, *trusting, "--json").stdout)["tools"]
    assert tools[0]["x-privasys"]["price"]["credits"] == 5000
    assert "management API" in run("tools", manager.management_url, *trusting).stderr


def test_call_pays_only_within_max_price(manager, trusting):
    call = ("call", f"{manager.url}/browse", "--data", '{"a": 1}', *trusting)
    unasked, too_dear = run(*call, input="y\n"), run(*call, "--max-price", 4999)
    assert (unasked.exit_code, too_dear.exit_code, manager.app.requests) == (1, 1, [])
    assert "add --max-price 5000" in unasked.stderr
    paid = run(*call, "--max-price", 9000)
    assert (paid.exit_code, paid.stdout_bytes) == (0, b'{"ok":true}')
    assert f"Charged 5000 credits (£0.005), call {manager.fees()[0]['call_id']}" in paid.stderr
    assert manager.app.requests[0].body == b'{"a": 1}'


def test_call_chooses_the_method_and_reads_data_from_a_file(manager, trusting):
    for target, more in (
        ("/items/7?a=b", ()),
        ("/free", ()),
        ("/other", ()),
        ("/other", ("--data", "@-")),
    ):
        done = run(
            "call",
            manager.url + target,
            *more,
            *trusting,
            "--max-price",
            20,
            input=b"\xef\xbb\xbf[1]",
        )
        assert done.exit_code == 0
    seen = [(each.method, each.target, each.body) for each in manager.app.requests]
    assert seen == [
        ("GET", "/items/7?a=b", b""),
        ("POST", "/free", b""),
        ("GET", "/other", b""),
        ("POST", "/other", b"[1]"),
    ]


def test_a_failed_call_prints_the_body_and_exits_non_zero(manager, trusting):
    manager.app.script = lambda seen: seen.answer(500, b'{"error":"broken"}')
    call = ("call", f"{manager.url}/browse", *trusting, "--max-price", 5000)
    plain, scripted = run(*call), run(*call, "--json")
    assert (plain.exit_code, plain.stdout, scripted.exit_code) == (1, '{"error":"broken"}', 1)
    assert "500: broken" in plain.stderr
    document = json.loads(scripted.stdout)
    assert (document["status"], document["charged"], document["body"]) == (
        500,
        0,
        {"error": "broken"},
    )


def test_an_unknown_outcome_says_how_to_retry(manager, trusting):
    finish = threading.Event()
    manager.app.script = lambda seen: (finish.wait(60), seen.answer())
    call = ("call", f"{manager.url}/browse", *trusting, "--max-price", 5000)
    advice = re.search(r"(--idempotency-key) (\w+)", run(*call, "--timeout", 0.2).stderr)
    finish.set()
    eventually(manager.fees)
    assert "Already charged" in run(*call, *advice.groups()).stderr
    assert len(manager.fees()) == 1


def test_a_saved_receipt_verifies(manager, trusting, tmp_path):
    call = ("call", f"{manager.url}/browse", *trusting, "--max-price", 5000, "--receipt")
    assert run(*call, tmp_path / "absent" / "r.json").exit_code == 2
    assert not manager.fees()
    assert run(*call, tmp_path / "r.json").exit_code == 0
    verified = run("receipt", "verify", tmp_path / "r.json", "--allow-simulated", "--json")
    assert json.loads(verified.stdout)["receipt"]["call_id"] == manager.fees()[0]["call_id"]


def test_connect_to_keeps_the_host_name(manager, trusting):
    result = run(
        "tools", "https://localhost", "--connect-to", f"127.0.0.1:{manager.port}", *trusting
    )
    assert "browse" in result.stdout


def test_bad_arguments_are_named(manager, trusting, tmp_path):
    (tmp_path / "junk").write_text("junk")
    for arguments, words in (
        ((manager.url, "--data", "{"), "not JSON"),
        ((manager.url, "--data", "@absent"), "No such file"),
        ((manager.url, "--ca", tmp_path / "junk"), "junk: not a PEM certificate"),
        ((manager.url, "--policy", tmp_path / "junk"), "junk: Expected '='"),
        ((manager.url, "--timeout", "nan"), "timeout must be above 0"),
        ((manager.url, "--receipt", "x" * 300 + "/r.json"), "is not a folder"),
        ((manager.url, "--connect-to", "a:b"), "must look like"),
        (("localhost:8443",), "must look like"),
    ):
        result = run("call", *trusting, *arguments)
        assert result.exit_code != 0
        assert words in result.stderr


@pytest.mark.parametrize(("typed", "fees"), [(b"y\n", 1), (b"\n", 0)])
def test_on_a_terminal_it_asks_and_shows_the_answer_as_text(manager, trusting, typed, fees):
    manager.app.script = lambda seen: seen.answer(body="é\x1b]0;title\x07".encode())
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tollhouse", "call", f"{manager.url}/browse", *trusting]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, typed)
        screen = b""
        with contextlib.suppress(OSError):  # EIO, once the command has ended
            while piece := os.read(ours, 4096):
                screen += piece
    os.close(ours)
    assert "5000 credits (£0.005)?" in screen.decode()
    assert (process.returncode, len(manager.fees())) == (1 - fees, fees)
    assert ("é\\x1b]0;title\\x07" in screen.decode()) == bool(fees)


def test_saving_a_policy_keeps_the_registers_that_it_pinned(manager, trusting, tmp_path):
    seen = json.loads(run("attest", manager.url, *trusting, "--json").stdout)["measurements"]
    path = tmp_path / "policy.toml"
    path.write_text(Policy(tdx=(TdxPin(**seen),)).to_toml())
    assert (
        run("attest", manager.url, *trusting, "--policy", path, "--save-policy", path).exit_code
        == 0
    )
    assert Policy.load(path).tdx == (TdxPin(**seen),)


def test_the_client_and_call_say_why_a_payer_is_refused(deploy, settings, tmp_path):
    manager = deploy(fees={"top_up_url": "https://shop.example"})
    spent, poor = Key(left=4000), Key(subject="poor")
    tell(manager, spent.figure | poor.figure, first=True, payer=10**6)
    for key, expected in (
        (Key(), ("key_unknown", None, None)),
        (spent, ("key_exhausted", 1000, None)),
        (poor, ("no_credit", 5000, "https://shop.example")),
    ):
        with Client(manager.url, **settings(manager, token=key.secret)) as client:
            with pytest.raises(PaymentRefused) as caught:
                client.call("browse")
            if key in (spent, poor):  # asking is free
                assert client.charge_for("a key").state == "unknown"
        refused = caught.value
        assert (refused.reason, refused.missing, refused.top_up_url) == expected
        (tmp_path / "key").write_text(key.secret)
        trust = "--ca", manager.ca, "--allow-simulated", "--token-file", tmp_path / "key"
        result = run("call", f"{manager.url}/browse", "--data", "{}", "--max-price", 5000, *trust)
        assert result.exit_code == 1
        assert f"{refused.response.error} ({refused.reason})" in result.stderr
