"""Health, status, metrics and logs."""

import json
import random
import subprocess
import sys

import pytest

from tests.support.manager import eventually


@pytest.mark.parametrize("workers", [1, 2])
def test_status_and_metrics(deploy, workers):
    manager = deploy(workers=workers)
    assert manager.request("GET", "/healthz", host="127.0.0.1").json() == {"status": "ok"}
    assert manager.request("GET", "/readyz", host="127.0.0.1").status == 401
    assert manager.admin("GET", "/readyz", role="monitoring").json() == {"status": "ready"}
    [entry] = manager.admin("GET", "/api/v1/status", role="monitoring").json()
    assert (entry["name"], entry["image"]) == ("browser", manager.config["apps"][0]["image"])

    for credits in (5000, 5000, 5000, 1):
        manager.pay(credits=credits)
    metric = manager.metric
    assert metric("enclave_os_containers_loaded") == 1
    assert metric("enclave_os_container_status", name="browser") in (1, 2)
    assert metric("enclave_os_api_requests_total", method="POST", path="app", status="200") == 3
    assert metric("enclave_os_api_requests_total", path="GET /healthz") == 1
    assert metric("tollhouse_credits_charged_total", app="browser") == 15_000
    assert metric("tollhouse_refusals_total", code="approval_mismatch") == 1
    assert metric("tollhouse_request_duration_seconds_count", app="browser") == 4
    assert metric("tollhouse_workers") == workers
    assert metric("tollhouse_fee_backlog") == 3 and metric("tollhouse_oldest_fee_age_seconds") > 0
    manager.acknowledge_all()
    assert metric("tollhouse_fee_backlog") == metric("tollhouse_oldest_fee_age_seconds") == 0


def test_with_no_apps_it_is_ready(deploy):
    assert deploy(apps=[]).admin("GET", "/readyz").json() == {"status": "ready", "containers": 0}


def test_random_requests_do_not_multiply_the_series(manager):
    chance = random.Random(0)
    for _ in range(200):
        method = chance.choice(("GET", "PURGE", "LINK", "MKCOL", "REPORT"))
        host = chance.choice(("localhost", "127.0.0.1"))
        manager.request(method, f"/{chance.random()}", host=host)
    lines = manager.admin("GET", "/metrics").body.decode().splitlines()
    assert len([line for line in lines if line.startswith("enclave_os_api_requests_total")]) < 10


def test_logs_are_json_and_hold_nothing_of_a_request(deploy):
    manager = deploy(workers=2)
    headers = manager.approval(subject="secret-payer") | {"Cookie": "secret"}
    paid = manager.pay("/browse;secret?secret", headers, b"secret")
    manager.pay(headers={"Authorization": "Bearer secret\x00"})
    manager.pay(headers={"X-Billing-Approved": "secret"})
    eventually(lambda: len(manager.logged("request")) == 3)
    text = manager.log_path.read_text()
    assert "secret" not in text and headers["Authorization"][-20:] not in text
    assert all("event" in json.loads(line) for line in text.splitlines())
    [line] = [line for line in manager.logged("request") if line["status"] == 200]
    assert (line["tool"], line["credits"]) == ("browse", 5000)
    assert line["call_id"] == paid.headers["X-Billing-Call-Id"]


def test_serve_imports_only_what_belongs_in_the_enclave():
    code = (
        "import sys, tollhouse.commands.serve, tollhouse.proxy.run.supervisor; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    outside = {"sqlalchemy", "wasmtime", "dcap_qvl", "tollhouse.client", "tollhouse.ledger"}
    outside.add("oauthlib")
    assert "tollhouse.proxy.rules.gate" in loaded and not outside & set(loaded)
