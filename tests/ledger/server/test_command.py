"""`tollhouse ledger serve`, started as an operator starts it."""

import contextlib
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner

from tests.ledger.feeds import ISSUER
from tests.support.manager import eventually
from tollhouse.cli import main
from tollhouse.ledger import Ledger


@contextlib.contextmanager
def started(location, *options):
    """SIGTERM must end it cleanly."""
    command = [sys.executable, "-m", "tollhouse", "ledger", "--db", location, "serve", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--listen", "127.0.0.1:0"], **pipes) as process:
        try:
            process.url = process.stdout.readline().rpartition(" ")[2].strip()
            yield process
        finally:
            process.terminate()
            process.said = process.communicate(timeout=60)[1]
            print(process.said)
    assert process.returncode == 0 and "Traceback" not in process.said


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_top_up_lets_a_payer_call_and_the_fee_comes_back(manager, location, tmp_path):
    with Ledger(location) as ledger:
        place = {"manager": manager.management_url, "issuer": manager.issuer.url}
        ledger.register("browser", owner="owner", **place)
    (tmp_path / "token").write_text(shop := manager.operator_token("billing"))
    options = [manager.management_url, "--issuer", manager.issuer.url, "--interval", "0.05"]
    options += ["--ca", manager.ca, "--token-file", tmp_path / "token", "--allow-simulated"]
    with started(location, *options) as server, httpx.Client(base_url=server.url) as http:
        headers = bearer(shop) | {"Idempotency-Key": "pay_1"}
        http.post("/v1/topups", headers=headers, json={"account": "payer", "credits": 7000})
        eventually(lambda: manager.pay(headers=manager.approval()).status == 200)
        payer = bearer(manager.token())
        eventually(lambda: http.get("/v1/account", headers=payer).json()["balance"] == 2000)
        assert "--page-client-id" in http.get("/sign-in.json").json()["error"]
    assert "topup of 7,000 credits for 'payer', by " in server.said


def test_it_serves_tls_and_outlives_a_silent_manager_and_a_lost_issuer(tmp_path):
    pem = tmp_path / "both.pem"
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    Ledger(tmp_path / "ledger.db").close()
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        options = [f"https://127.0.0.1:{silent.getsockname()[1]}", "--allow-simulated"]
        options += ["--issuer", f"http://127.0.0.1:{refusing.getsockname()[1]}"]
        options += ["--tls-cert", pem, "--page-client-id", "page"]
        with started(tmp_path / "ledger.db", *options) as server:
            with pytest.raises(httpx.TransportError):
                httpx.get(server.url.replace("https:", "http:"))
            trusting = ssl.create_default_context(cafile=pem)
            with httpx.Client(base_url=server.url, verify=trusting) as http:
                assert http.get("/healthz").is_success and "Tollhouse" in http.get("/").text
                assert http.get("/sign-in.json").status_code == 503
            silent.close()
    assert "the page cannot sign in" in server.said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--listen 0.0.0.0:0", "--behind-proxy"),
        ("--listen [::]:0", "--behind-proxy"),
        ("--listen 127.0.0.1:{port}", "already in use"),
        ("--listen ledger:x --behind-proxy", "an IP address and a port"),
        ("--listen 0.0.0.0:{port} --behind-proxy", "already in use"),
        ("--listen 127.0.0.1:0", "there is no ledger"),
        ("--tls-key {file}", "needs --tls-cert"),
        ("--tls-cert {file}", "PEM"),
        ("--issuer http://id.example", "https"),
        ("--page-client-id page --page-param scope", "must look like"),
        ("--metrics 9000", "name a manager"),
    ],
)
def test_it_says_why_it_will_not_start(tmp_path, options, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = options.format(port=taken.getsockname()[1], file=__file__).split()
        command = ["ledger", "--db", str(tmp_path / "none.db"), "serve", "--issuer", ISSUER]
        result = CliRunner().invoke(main, [*command, *given], catch_exceptions=False)
    assert result.exit_code and cause in result.stderr
