"""The command against real managers, over attested connections."""

import json
import random
import shutil
import socket
import subprocess
import sys
import time
from urllib.parse import parse_qsl
from urllib.request import ProxyHandler, build_opener

import pytest
from click.testing import CliRunner

from tests.ledger.backlog import prefill
from tests.ledger.feeds import ISSUER, MockManager, event
from tests.support.forks import Fork
from tests.support.manager import eventually
from tests.support.stand_in import Enclave, StandIn
from tollhouse import Client
from tollhouse.cli import main
from tollhouse.ledger import Ledger, Puller


class Platform:
    """A ledger, and the command line that settles a manager's fees into it."""

    def __init__(self, ledger, location, manager):
        self.ledger = ledger
        self.token = manager.folder / "token"
        self.token.write_text(manager.operator_token("billing") + "\n")
        self.command = ["ledger", "--db", location, "settle", manager.management_url]
        self.command += ["--ca", str(manager.ca), "--token-file", str(self.token)]
        self.command.append("--allow-simulated")
        place = {"manager": manager.management_url, "issuer": manager.issuer.url}
        ledger.register("browser", owner="owner", **place)

    def settle(self, *more, code=0):
        result = CliRunner().invoke(main, [*self.command, "--once", *more], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result


@pytest.fixture
def platform_of(location):
    with Ledger(location) as ledger:
        yield lambda manager: Platform(ledger, location, manager)
        assert ledger.audit().listed == []


def call(manager, subject="payer"):
    return manager.pay(headers=manager.approval(subject=subject))


def test_a_payer_is_charged_blocked_and_let_in_again(deploy, platform_of):
    manager = deploy()
    platform = platform_of(manager)
    ledger = platform.ledger
    ledger.topup("payer", 5000)
    assert call(manager).status == 200
    assert "settled 1 (5,000 credits)" in platform.settle().stdout
    assert ledger.balances().accounts == {"payer": 0, "owner": 4250}
    assert (ledger.balances().platform, manager.fees()) == (750, [])

    assert call(manager).code == "payer_refused"
    ledger.set_overdraft("payer", 5000)
    platform.settle()
    unfunded = call(manager)
    ledger.bill("owner", 10_000)
    platform.settle()
    manager.restart()
    refused = call(manager)
    assert (refused.status, refused.headers["X-Privasys-Payer-Refused"]) == (402, "true")
    assert ledger.balance("owner").blocked and call(manager, "owner").status == 200

    ledger.refund(unfunded.headers["X-Billing-Call-Id"])
    ledger.topup("payer", 1_000_000)
    [result] = json.loads(platform.settle("--json").stdout)
    assert (result["settled"], result["credits"], result["blocked"]) == (1, 0, 1)
    assert call(manager).status == 200
    platform.settle()
    assert ledger.balance("payer").balance == 995_000
    assert list(ledger.incidents()) == []


def test_a_restored_or_wiped_manager_settles_each_fee_once(deploy, platform_of):
    manager = deploy()
    platform = platform_of(manager)
    ledger = platform.ledger
    ledger.topup("payer", 20_000)
    call(manager)
    manager.stop()
    backup = shutil.copytree(manager.state_dir, manager.folder / "backup")
    manager.start()
    call(manager), call(manager), call(manager, "guest")
    platform.settle()

    manager.stop()
    shutil.rmtree(manager.state_dir)
    backup.rename(manager.state_dir)
    manager.start()
    call(manager)
    result = platform.settle()
    assert "seen before 1" in result.stdout and "disk was restored" in result.stderr
    assert (ledger.balance("payer").balance, call(manager, "guest").status) == (0, 402)

    manager.stop()
    (manager.state_dir / "fees.db").write_bytes(b"damaged" * 1000)
    manager.start()
    call(manager)
    assert "new_epoch" in platform.settle().stderr
    assert (ledger.balance("payer").balance, call(manager).status) == (-5000, 402)


def test_racing_pullers_killed_at_random_settle_every_fee_once(deploy, platform_of):
    count, payers = 6000, [f"payer {number}" for number in range(20)]
    manager = deploy(start=False)
    prefill(manager, count, payers, credits=7)
    platform = platform_of(manager.start())
    ledger = platform.ledger
    command = [*platform.command, "--page-size", "25"]
    choose = random.Random(1)

    def charged():
        return -sum(each.credit for each in ledger.balances().details)

    pullers = [Fork(command) for _ in range(2)]
    try:
        kills = 0
        while kills < 15 and (before := charged()) < 6 * count:
            eventually(lambda before=before: charged() > before)
            time.sleep(choose.random() / 50)
            victim = pullers.pop(choose.randrange(2))
            assert victim.poll() is None
            victim.kill()
            victim.wait()
            pullers.append(Fork(command))
            kills += 1
    finally:
        for puller in pullers:
            puller.kill()
            puller.wait()
    finishers = [Fork([*command[:-1], "200", "--once"]) for _ in range(2)]
    assert kills and [puller.wait() for puller in finishers] == [0, 0]
    expected = dict.fromkeys(payers, -7 * count // 20) | {"owner": 7 * count * 85 // 100}
    assert ledger.balances().accounts == expected
    assert (ledger.audit().fees, ledger.parked_count(), manager.fees()) == (count, 0, [])
    assert list(ledger.incidents()) == []
    assert call(manager, "payer 3").status == 402


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_nothing_is_settled_without_attestation_or_the_billing_role(deploy, platform_of):
    manager = deploy()
    platform = platform_of(manager)
    call(manager)
    platform.command.remove("--allow-simulated")
    assert "simulated" in platform.settle(code=1).stderr
    platform.token.write_text(manager.token())
    assert "privasys-platform:billing" in platform.settle("--allow-simulated", code=1).stderr
    assert (platform.ledger.audit().fees, len(manager.fees())) == (0, 1)

    platform.token.write_text(manager.operator_token("billing"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"https://127.0.0.1:{closed.getsockname()[1]}"
        result = platform.settle("--allow-simulated", down, code=1)
    assert "settled 1 " in result.stdout and f"{down}: cannot reach" in result.stderr


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_the_service_outlives_its_manager_serves_metrics_and_stops_cleanly(deploy, platform_of):
    manager = deploy()
    platform = platform_of(manager)
    platform.ledger.topup("payer", 1_000_000)
    log = manager.folder / "puller.log"
    command = [sys.executable, "-m", "tollhouse", *platform.command]
    command += ["--interval", "0.02", "--metrics", "0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as puller:
        try:
            address = eventually(log.read_text).split("\n")[0].split()[-1]

            def shows(name, value):
                with build_opener(ProxyHandler({})).open(address) as metrics:
                    line = f'tollhouse_ledger_{name}{{manager="{manager.management_url}"}} {value}'
                    return line in metrics.read().decode()

            call(manager)
            eventually(lambda: shows("credits_total", 5000.0))
            manager.stop()
            eventually(lambda: shows("up", 0.0))
            call(manager.start())
            eventually(lambda: shows("credits_total", 10_000.0))
        finally:
            puller.terminate()
    assert puller.returncode == 0 and "settled 2 (10,000 credits)" in log.read_text()


class GoRuntime(StandIn):
    """Serves the plain feed, with the stock attestation."""

    def __init__(self):
        self.feed = MockManager(plain=True)
        super().__init__(Enclave())

    def answer(self, method, path, headers, body):
        if not path.startswith("/api/v1/api-fees"):
            return 404, {}, b"404 page not found\n"
        status, page = self.feed.pull(dict(parse_qsl(path.partition("?")[2])))
        return status, {}, page


def test_the_go_runtime_is_attested_before_it_gets_the_token(ledger):
    with GoRuntime() as runtime:
        runtime.feed.add(event(), event(payer="\ud800"), event())
        ledger.register("browser", owner="owner", manager=runtime.url, issuer=ISSUER)

        def pull(**trust):
            settings = {"ca": runtime.enclave.authority.cert_pem, "token": "secret", **trust}
            return Puller(ledger, [runtime.url], lambda url: Client(url, **settings)).once()[0]

        assert pull().error and not any("Authorization" in each[2] for each in runtime.requests)
        result = pull(allow_simulated=True)
    assert (result.error, result.settled, result.parked, runtime.feed.events) == (None, 2, 1, [])
