"""A worker that cannot install a change never goes on serving what it replaced."""

import base64
import contextlib

import pytest

from tests.support.components import ECHO, component, price, wasm_entry
from tests.support.manager import encode_request, eventually, is_running, read_response

# Makes a new leaf fail in each process for which the folder has a file.
FAULT = """
import os
from OpenSSL import SSL

use_certificate = SSL.Context.use_certificate

def unless_broken(context, certificate):
    if os.path.exists(f"{os.path.dirname(__file__)}/{os.getpid()}"):
        raise MemoryError
    use_certificate(context, certificate)

SSL.Context.use_certificate = unless_broken
"""


def shop(credits):
    return component({"echo": ECHO}, {"price:echo": price(credits)})


@pytest.fixture
def start(deploy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    managers = []

    def start(workers):
        apps, prefix = [wasm_entry(tmp_path, shop(5000))], ("env", f"PYTHONPATH={tmp_path}")
        managers.append(deploy(workers=workers, apps=apps, prefix=prefix))
        return managers[-1]

    yield start
    for manager in managers:  # by hand, since its log rightly has an internal error
        manager.process.terminate()
        manager.process.wait(60)


def reprice(manager, credits):
    """The error of the load, if any."""
    entry = manager.config["apps"][0]
    load = {"name": entry["name"], "hostname": entry["hostname"]}
    encoded = base64.b64encode(shop(credits)).decode()
    assert manager.admin("POST", "/api/v1/containers", load | {"wasm": encoded}).status == 202

    def ended():
        try:
            [status] = manager.admin("GET", "/api/v1/status").json()
        except OSError:  # it reached the worker that is being ended
            return None
        return status.get("replacement", {"status": "failed"})["status"] == "failed" and status

    return eventually(ended, 90).get("error")


def prices(manager):
    target = f"/rpc/{manager.config['apps'][0]['name']}/echo"
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(manager.connect()) for _ in range(24)]
        for sock in socks:
            sock.sendall(encode_request("POST", target))
        return {read_response(sock).headers["X-Billing-Price"] for sock in socks}


def test_one_that_fails_is_replaced(start, tmp_path):
    manager = start(workers=2)
    broken = manager.logged("worker_started")[0]["pid"]
    (tmp_path / str(broken)).touch()
    assert reprice(manager, 9000) is None
    assert not is_running(broken)
    eventually(lambda: len(manager.logged("worker_started")) == 3)
    assert prices(manager) == {"9000 credits"}


@pytest.mark.parametrize("workers", [1, 2])
def test_if_all_fail_so_does_the_load(start, tmp_path, workers):
    manager = start(workers)
    pids = [manager.process.pid, *(line["pid"] for line in manager.logged("worker_started"))]
    for pid in pids:
        (tmp_path / str(pid)).touch()
    assert "no worker could take the change" in reprice(manager, 9000)
    assert prices(manager) == {"5000 credits"}
    assert "components/" not in (manager.state_dir / "apps.json").read_text()
    for pid in pids:
        (tmp_path / str(pid)).unlink()
    assert reprice(manager, 7000) is None
    assert prices(manager) == {"7000 credits"}
