"""The demo, from the checkout and as a user installs it."""

import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.manager import eventually
from tests.support.shared import unavailable

ROOT = Path(__file__).parents[1]


def assert_whole_tour(output):
    for expected in (
        "Attested price of redact: up to 5000 credits",
        "402  X-Billing-Price: 5000 credits",
        "200  X-Billing-Charged: 5000 credits",
        "pay the toll before the gate opens",
        "400  nothing charged",
        "pulls the fees, and finds 1",
        "Verified receipt: payer paid 5000 credits",
        '"repeated": true',
        '"reason":"key_exhausted"',
    ):
        assert expected in output
    assert re.search(r"payer +995,000\n +developer +4,250\n +platform +750\n", output)
    spent = figure(r"calls cost ([\d,]+) credits", output)
    assert 250_000 - 5000 < spent <= 250_000
    assert figure(r"payer +([\d,]+)\n", output) == 995_000 - spent
    return spent


def figure(pattern, output):
    """The last that fits."""
    return int(re.findall(pattern, output)[-1].replace(",", ""))


def assert_page_shows_both_sides(url, spent):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        for who, shown in {
            "The payer": {
                "Balance": f"{1_000_000 - spent + 500_000:,} credits",
                "Spending": f"{spent:,} credits",
                "API keys": f"{spent - 10_000:,} of 250,000",
                "Statement": "summariser / redact",
            },
            "The developer": {"Earnings": f"{spent * 85 // 100:,} credits", "Invoices": "issued"},
        }.items():
            page.get_by_role("button", name="Sign in").click()
            page.get_by_role("button", name=who).click()
            for part, text in shown.items():
                expect(page.get_by_role("region", name=part)).to_contain_text(text, timeout=30_000)
            page.get_by_role("button", name="Sign out").click()


def test_the_demo_keeps_serving_and_its_commands_work():
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    command = [sys.executable, "-m", "tollhouse", "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while (line := demo.stdout.readline()) and not line.startswith("Serving"):
                output += line
            spent = assert_whole_tour(output) + 2 * 5000  # the tour's own call, and curl's
            offered = re.findall(r"^  (curl .*|\S*tollhouse (?:ledger|mcp) .*)$", output, re.M)
            listing = '{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n'
            refused, paid, topped_up, _, tools = (
                subprocess.check_output(line, shell=True, text=True, input=listing)
                for line in offered
            )
            balance = f"{1_500_000 - spent:,}"
            eventually(lambda: balance in subprocess.getoutput(offered[3]))
            assert_page_shows_both_sides(re.findall(r"http://\S+", output)[-1], spent)
        finally:
            demo.terminate()
    assert demo.returncode == 0
    assert refused.startswith("HTTP/1.1 402") and "X-Billing-Charged: 5000 credits" in paid
    assert '"repeated":false' in topped_up and "summarise" in tools
    assert "tollhouse explore https://localhost:" in output


@pytest.mark.parametrize(
    ("listen", "cause"), [("127.0.0.1:{}", "already in use"), ("{}", "must look like")]
)
def test_the_issuer_says_why_it_cannot_listen(listen, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = listen.format(taken.getsockname()[1])
        command = [sys.executable, "-m", "tollhouse.demo.issuer", "--listen", address]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "setting"), [("wheel", "CC=false"), ("git", "TOLLHOUSE_COMPILE=0")]
)
def test_an_installed_demo_runs_outside_the_checkout(tmp_path, source, setting, monkeypatch):
    """With no working compiler, or told not to use it. The smoke test runs a compiled wheel."""
    monkeypatch.delenv("TOLLHOUSE_COMPILE", raising=False)
    monkeypatch.setenv(*setting.split("="))
    if not (ROOT / ".git").exists():
        unavailable("this is not a git checkout")
    # A fresh environment that borrows our dependencies, though not the editable Tollhouse.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [tmp_path / "env/bin/python", "-m", "pip", "-q", "install", "--ignore-installed"]
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path]
        subprocess.run([*build, tmp_path / "clone"], check=True, capture_output=True)
        [wanted] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "--no-deps", "--no-build-isolation", "--no-index", wanted], check=True)

    tracked = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=ROOT, text=True
    )
    for name in tracked.split():
        if name.startswith(
            ("tollhouse/", "wire/", "manifest/", "attestation/", "sandbox/", "tokens/", "proxy/")
        ):
            assert (packages / "tollhouse" / name.removeprefix("tollhouse/")).exists()
    assert not list(packages.rglob("*.so"))
    demo = [tmp_path / "env/bin/tollhouse", "demo", "--once"]
    assert_whole_tour(subprocess.check_output(demo, cwd=tmp_path, text=True))
