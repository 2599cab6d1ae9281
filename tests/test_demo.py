"""The demo, from the checkout and as a user installs it."""

import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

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
    ):
        assert expected in output
    assert re.search(r"payer +995,000\n +developer +4,250\n +platform +750\n", output)


def test_the_demo_keeps_serving_and_its_commands_work():
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    command = [sys.executable, "-m", "tollhouse", "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while (line := demo.stdout.readline()) and not line.startswith("Serving"):
                output += line
            assert_whole_tour(output)
            offered = re.findall(r"^  (curl .*|\S*tollhouse (?:ledger|mcp) .*)$", output, re.M)
            listing = '{"jsonrpc":"2.0","id":1,"method":"tools/list"}\n'
            refused, paid, pulled, _, balances, tools = (
                subprocess.check_output(line, shell=True, text=True, input=listing)
                for line in offered
            )
        finally:
            demo.terminate()
    assert demo.returncode == 0
    assert refused.startswith("HTTP/1.1 402") and "X-Billing-Charged: 5000 credits" in paid
    assert '"seq":2' in pulled and re.search("990,?000", balances) and "summarise" in tools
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_demo_runs_outside_the_checkout(tmp_path, source, monkeypatch):
    monkeypatch.setenv("TOLLHOUSE_COMPILE", "0")  # the smoke test runs a compiled wheel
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
    demo = [tmp_path / "env/bin/tollhouse", "demo", "--once"]
    assert_whole_tour(subprocess.check_output(demo, cwd=tmp_path, text=True))
