"""Loading, repricing and unloading components, on a real manager."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.components import ECHO, OUTCOME, component, price, wasm_entry
from tests.support.manager import eventually
from tollhouse.cli import main
from tollhouse.ledger import Ledger
from tollhouse.proxy.config.loads import LoadError, load_from_config

EXAMPLE = Path(__file__).parents[4] / "deploy" / "examples" / "wasm"
CONTAINERS = "/api/v1/containers"


def priced(credits):
    return component({"echo": ECHO}, {"price:echo": price(credits)})


def reference(content):
    return f"shop@sha256:{hashlib.sha256(content).hexdigest()}"


def request_load(manager, content, token=None, **more):
    load = {"name": "shop", "hostname": "localhost", "wasm": base64.b64encode(content).decode()}
    return manager.admin("POST", CONTAINERS, load | more, token=token)


def status(manager):
    return next(iter(manager.admin("GET", "/api/v1/status").json()), {})


def load(manager, content, **more):
    assert request_load(manager, content, **more).json()["image"] == reference(content)
    running = {"image": reference(content), "status": "running"}
    eventually(lambda: running.items() <= status(manager).items(), 600)


def pay(manager, credits):
    return manager.pay("/rpc/shop/echo", body=b'{"text": ""}', credits=credits)


def test_a_load_persists_and_an_unload_leaves_only_its_fees(deploy):
    manager = deploy(apps=[])
    load(manager, priced(5))
    manager.restart()
    assert pay(manager, 5).charged == "5 credits"
    assert manager.admin("GET", "/readyz").status == 200

    request_load(manager, component({"echo": ECHO}, {"price:echo": price("9")}))
    assert 'annotation "price:echo"' in eventually(lambda: status(manager).get("error"))
    manager.kill()
    manager.start()
    assert pay(manager, 5).charged == "5 credits"

    assert manager.admin("DELETE", f"{CONTAINERS}/shop").status == 200
    assert status(manager) == {}
    assert [*manager.state_dir.glob("components/*"), *manager.state_dir.glob("compiled/*")] == []
    assert manager.fees()[-1]["credits"] == 5


def test_repricing_under_load(deploy):
    manager = deploy(apps=[], workers=2)
    load(manager, priced(5))
    answers, stop = [], threading.Event()

    def keep_calling(credits):
        while not stop.is_set():
            answers.append((credits, pay(manager, credits).status))

    callers = [threading.Thread(target=keep_calling, args=(credits,)) for credits in (5, 9)]
    for caller in callers:
        caller.start()
    try:
        eventually(lambda: (5, 200) in answers)
        load(manager, priced(9))
        eventually(lambda: (9, 200) in answers and (5, 402) in answers)
    finally:
        stop.set()
        for caller in callers:
            caller.join()
    assert {status for _, status in answers} <= {200, 402, 421}
    images = {credits: reference(priced(credits)).partition("@")[2] for credits in (5, 9)}
    paid = [(credits, images[credits]) for credits, status in answers if status == 200]
    assert sorted((fee["credits"], fee["image_digest"]) for fee in manager.fees()) == sorted(paid)


def test_requests_that_are_refused(manager):
    content = priced(5)
    for more, cause in [
        ({"wasm": "/etc/passwd.wasm"}, "in base64"),
        ({"image": reference(priced(1))}, "which `image` does not name"),
        ({"docs": {"price:echo": price(1)}}, "not measured"),
    ]:
        response = request_load(manager, content, **more)
        assert (response.status, cause in response.json()["error"]) == (400, True)
    permit = [{"name": "shop", "digest": reference(priced(1)).partition("@")[2]}]
    token = manager.issuer.token("operator", ["privasys-platform:manager"], containers=permit)
    assert request_load(manager, content, token).status == 403
    assert not list(manager.state_dir.glob("components/*"))
    assert request_load(manager, priced(1), token, hostname="shop.test").status == 202


@pytest.mark.parametrize(
    "entry",
    [
        {"wasm": "a.wasm", "port": 80},
        {"wasm": "a.wasm", "volumes": ["a:/a"]},
        {"wasm": "a.wasm", "resources": {"vcpus": 1}},
        {"image": reference(b""), "port": 80, "max_fuel": 5},
    ],
)
def test_a_field_of_the_other_runtime_is_refused(tmp_path, entry):
    with pytest.raises(LoadError, match="does not apply"):
        load_from_config({"name": "shop", **entry}, tmp_path)


def test_the_config_resolves_the_path_and_the_host_name(tmp_path):
    found = load_from_config({"name": "Shop", "wasm": "a.wasm"}, tmp_path)
    assert (found.wasm, found.hostname) == (str(tmp_path / "a.wasm"), "shop")


def test_other_bytes_than_those_pinned_stop_the_start(deploy, tmp_path):
    entry = wasm_entry(tmp_path, priced(1), image=reference(priced(5)))
    manager = deploy(start=False, apps=[entry])
    manager.spawn()
    assert manager.process.wait(60) == 1
    assert "which `image` does not name" in manager.log_path.read_text()


def test_functions_wait_for_the_configure_function(deploy, tmp_path):
    content = component({"echo": ECHO, "setup": OUTCOME}, {"config-api": "setup"})
    manager = deploy(apps=[wasm_entry(tmp_path, content, owners=["owner"])])

    def setup(subject, outcome):
        body = json.dumps({"status": outcome, "app_auth": manager.token(subject)}).encode()
        return manager.request("POST", "/rpc/shop/setup", body=body).status

    assert (setup("payer", 200), setup("owner", 1)) == (403, 422)
    assert pay(manager, 0).code == "awaiting_config"
    assert manager.request("GET", "/rpc/shop/schema").status == 200
    assert (setup("owner", 200), pay(manager, 0).status) == (200, 200)


@pytest.mark.timeout(900)  # the compiler yields the CPU to all else on the machine
def test_the_example_from_its_wit_to_the_ledger(deploy, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    build = "-d verifier.wit -w verifier componentize app -o built.wasm"
    compiler = Path(sys.executable).with_name("componentize-py")
    subprocess.run([compiler, *build.split()], cwd=source, check=True)
    run(
        "wasm",
        "annotate",
        source / "verifier.wit",
        source / "built.wasm",
        "-o",
        source / "out.wasm",
    )
    manager = deploy(apps=[])
    load(manager, (source / "out.wasm").read_bytes())

    (token := tmp_path / "token").write_text(manager.token())
    connection = ("--ca", manager.ca, "--allow-simulated", "--token-file", token)
    # The specimen passport of ICAO 9303.
    lines = (
        "P<UTOERIKSSON<<ANNA<MARIA" + "<" * 19 + "\nL898902C36UTO7408122F1204159ZE184226B<<<<<10"
    )
    path = "/rpc/shop/verify-document"
    data = json.dumps({"lines": lines})
    answer = run("call", manager.url + path, "--data", data, "--max-price", 5000, *connection)
    assert json.loads(answer)["returns"][0]["value"]["ok"]["number"] == "L898902C3"
    forged = manager.pay(path, body=data.replace("740812", "840812").encode())
    assert (forged.status, b"date of birth" in forged.body) == (422, True)

    database = tmp_path / "ledger.db"
    with Ledger(database) as ledger:
        ledger.register(
            "shop", owner="owner", manager=manager.management_url, issuer=manager.issuer.url
        )
        ledger.topup("payer", 10_000)
        token.write_text(manager.operator_token("billing"))
        run("ledger", "--db", database, "settle", manager.management_url, "--once", *connection)
        assert ledger.balances().accounts == {"payer": 5000, "owner": 4250}
