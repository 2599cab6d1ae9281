"""The alert rules: promtool accepts them, they fire as they should, and their metrics exist."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.manager import eventually
from tests.support.shared import unavailable
from tollhouse import Client
from tollhouse.ledger import Ledger, Puller

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
CASES = Path(__file__).with_name("alert_cases.yml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "rules", "--lint-fatal", ALERTS],
        ["check", "config", "--syntax-only", ALERTS.with_name("prometheus.yml")],
        ["test", "rules", CASES],
    ],
    ids=["rules", "config", "cases"],
)
def test_promtool(arguments):
    if not shutil.which("promtool"):
        unavailable("needs promtool, from Debian's prometheus package")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_a_case_and_advice():
    names = {rule["alert"] for rule in RULES}
    assert names == set(re.findall(r'alertname="(\w+)"', CASES.read_text()))
    advised = re.findall(r"(?m)^\| `(Tollhouse\w+)`", (ROOT / "docs/operating.md").read_text())
    assert names == set(advised)


def test_every_metric_and_label_that_they_name_is_exported(deploy, tmp_path):
    manager = deploy(fees={"prepaid": True}, limits={"connections": 8})
    assert manager.pay().code == "awaiting_balances"
    manager.app.script = lambda seen: seen.send(b"not HTTP\r\n\r\n")
    assert manager.request("POST", "/free").code == "app_failed"
    with contextlib.suppress(OSError), contextlib.ExitStack() as idle:
        for _ in range(10):
            idle.enter_context(manager.connect())
    eventually(lambda: manager.metric("tollhouse_share_full_total"))

    token = manager.operator_token("billing")
    settings = {"ca": manager.ca, "allow_simulated": True, "token": token}
    with Ledger(str(tmp_path / "ledger.db")) as ledger:
        puller = Puller(ledger, [manager.management_url], lambda url: Client(url, **settings))
        assert puller.once()[0].error is None
    text = manager.admin("GET", "/metrics").body + generate_latest(puller.metrics.registry)
    families = text_string_to_metric_families(text.decode())
    samples = [sample for family in families for sample in family.samples]

    for rule in RULES:
        selectors = re.findall(r"\b((?:tollhouse|enclave_os)_\w+)(\{.*?\})?", rule["expr"])
        assert selectors or rule["expr"].startswith("up{")
        shown = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) - {"instance"}
        for name, matchers in selectors:
            series = [sample.labels for sample in samples if sample.name == name]
            for label, operator, value in re.findall(r'(\w+)(!=|=~?)"(.*?)"', matchers):
                wanted = operator != "!="
                series = [s for s in series if bool(re.fullmatch(value, s[label])) == wanted]
            assert series and shown <= series[0].keys(), (rule["alert"], name)
