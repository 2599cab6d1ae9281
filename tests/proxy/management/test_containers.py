"""Who may do what under /api/v1/containers. None of it needs an engine."""

import subprocess
import sys

import pytest

from tests.support.apps import CONTAINERS
from tests.support.manager import APP_ID, MANIFEST, encode_request, eventually

DIGEST = "sha256:" + "a" * 64
# Its port makes it fail before any engine is asked.
LOAD = {"name": "new", "image": f"registry.example/new@{DIGEST}", "port": 0}


@pytest.fixture(scope="module")
def manager_options():
    return {"load": {"owners": ["owner"]}}


def status_of(manager, name):
    entries = manager.admin("GET", "/api/v1/status").json()
    return next((entry for entry in entries if entry["name"] == name), None)


def failure_of(manager, name):
    return eventually(lambda: status_of(manager, name).get("error"))


def limited_to(manager, containers):
    roles = ["privasys-platform:manager"]
    return manager.token("operator", roles=roles, containers=containers)


@pytest.mark.parametrize(
    ("method", "path"), [("POST", ""), ("DELETE", "/browser"), ("POST", "/browser/freeze")]
)
def test_changes_need_the_manager_role(manager, method, path):
    assert manager.admin(method, CONTAINERS + path, {}, token=manager.token("owner")).status == 401
    for role in ("monitoring", "billing"):
        answer = manager.admin(method, CONTAINERS + path, {}, role=role)
        assert answer.status == 403
        assert answer.json()["error"] == "manager role required for container operations"


@pytest.mark.parametrize(
    ("claim", "may_load", "may_unload"),
    [
        ([{"name": "new", "digest": DIGEST}], True, True),
        ([{"name": "other", "digest": DIGEST}], True, False),
        ([{"name": "new", "digest": "sha256:" + "b" * 64}], False, True),
        ([{"name": "new"}], False, True),
        ([], False, False),
        ("*", False, False),
        ({"name": "new", "digest": DIGEST}, False, False),
        ([{"name": "new", "digest": DIGEST}, 7], False, False),
        ([{"name": "new", "digest": "sha256:a"}], False, False),
    ],
)
def test_the_containers_claim(manager, claim, may_load, may_unload):
    manager.admin("DELETE", f"{CONTAINERS}/new")
    token = limited_to(manager, claim)
    assert manager.admin("POST", CONTAINERS, LOAD, token=token).status == (202 if may_load else 403)
    unload = manager.admin("DELETE", f"{CONTAINERS}/new", token=token)
    assert unload.status == (200 if may_unload else 403)


def test_a_load_cannot_replace_an_app_that_the_token_may_not_unload(manager):
    token = limited_to(manager, [{"name": "new", "digest": DIGEST}])
    answer = manager.admin("POST", CONTAINERS, LOAD | {"name": "browser"}, token=token)
    assert answer.json()["error"] == "container unload not permitted by token policy"


@pytest.mark.parametrize(
    "document", [[], {}, LOAD | {"hostname": "*.example"}, LOAD | {"port": "1"}]
)
def test_a_malformed_load_is_400(manager, document):
    assert manager.admin("POST", CONTAINERS, document).status == 400


def test_other_faults_show_in_status_until_an_unload(manager):
    answer = manager.admin("POST", CONTAINERS, LOAD)
    assert answer.json() == {"name": "new", "image": LOAD["image"], "status": "loading"}
    assert "`port`" in failure_of(manager, "new")
    manager.admin("DELETE", f"{CONTAINERS}/new")
    manager.admin("POST", CONTAINERS, LOAD | {"port": 80, "hostname": "localhost"})
    assert failure_of(manager, "new") == '`hostname` "localhost" is in use by app "browser"'
    manager.admin("DELETE", f"{CONTAINERS}/new")
    assert status_of(manager, "new") is None


def test_an_app_cannot_take_a_name_of_the_management_api(deploy, tmp_path):
    no_engine = ("env", f"DOCKER_HOST=unix://{tmp_path}/absent")
    manager = deploy(apps=[], tls={"names": ["manager.test"]}, prefix=no_engine)
    manager.admin("POST", CONTAINERS, LOAD | {"port": 80, "hostname": "manager.test"})
    refusal = '`hostname` "manager.test" is the management API\'s, in `tls.names`'
    assert failure_of(manager, "new") == refusal

    manager.stop()
    manager.config["apps"] = [manager.entry(MANIFEST, hostname="manager.test")]
    manager.spawn()
    assert manager.process.wait(60) == 1
    assert refusal in manager.log_path.read_text()


def test_a_freeze_must_say_which_way_and_name_a_loaded_app(manager):
    assert manager.admin("POST", f"{CONTAINERS}/browser/freeze", {}).status == 400
    assert manager.admin("POST", f"{CONTAINERS}/absent/freeze", {"frozen": True}).status == 500


def test_logs_are_for_the_owner_alone(manager):
    def logs(token, name="browser", query=""):
        return manager.admin("GET", f"{CONTAINERS}/{name}/logs?{query}", token=token).status

    def with_role(role):
        return manager.token("someone", roles=[f"privasys-platform:app:{APP_ID}:{role}"])

    owner = manager.token("owner")
    assert [logs(token) for token in (manager.operator_token(), with_role("admin"), "x")] == [
        403
    ] * 3
    assert logs(owner, "absent") == 403
    assert logs(owner) == logs(with_role("owner")) == 404  # an upstream has none
    for query in ("stream=both", "tail_bytes=0", "tail_bytes=many"):
        assert logs(owner, query=query) == 400


@pytest.mark.parametrize("action", ["config-complete", "attestation-extensions"])
def test_an_apps_own_routes_are_closed_to_the_outside(manager, action):
    answer = manager.admin("POST", f"{CONTAINERS}/browser/{action}", {})
    assert (answer.status, answer.code) == (403, "inside_only")


def test_a_freeze_and_an_unload_outlast_a_crash_but_not_an_edit(deploy):
    manager = deploy()
    manager.admin("POST", f"{CONTAINERS}/browser/freeze", {"frozen": True})
    manager.kill()
    assert manager.start().pay().code == "app_paused"
    manager.admin("DELETE", f"{CONTAINERS}/browser")
    manager.kill()
    assert status_of(manager.start(), "browser") is None
    manager.config["apps"] = [manager.entry(MANIFEST, owners=["owner"])]
    manager.restart()
    assert manager.pay().status == 200


def test_a_load_may_not_put_its_configure_gate_on_a_public_route(deploy):
    surfaces = {"public": [{"method": "POST", "path": "/hooks/"}]}
    gate = {"config_api": {"path": "/hooks/configure"}}
    manager = deploy(start=False, manifest={"surfaces": surfaces}, load=gate)
    manager.spawn()
    assert manager.process.wait(60) == 1
    assert "public or static routes" in manager.log_path.read_text()


def test_the_docker_sdk_is_not_imported_until_an_app_needs_it():
    check = "import sys, tollhouse.proxy.run.supervisor; sys.exit('docker' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("method", "target", "status", "code"),
    [
        ("GET", "/nowhere", 404, "not_found"),
        ("GET", "//[/readyz", 404, "not_found"),
        ("GET", "/%ff%zz?%ff=%", 404, "not_found"),
        ("PURGE", "/readyz", 405, "method_not_allowed"),
        ("GET", CONTAINERS, 405, "method_not_allowed"),
        ("GET", f"{CONTAINERS}/%ff%00/logs", 403, "owner_required"),
        ("GET", "/api/v1/api-fees?after=%ff", 400, "bad_request"),
    ],
)
def test_every_refusal_is_in_our_form(manager, method, target, status, code):
    answer = manager.admin(method, target)
    assert (answer.status, answer.code, answer.json()["code"]) == (status, code, code)
    assert (answer.headers["Server"], answer.headers["X-Tollhouse-Route"]) == (None, None)


def test_a_body_is_bounded_and_read_only_for_those_who_may_write(deploy):
    manager = deploy(limits={"management_body_bytes": 100_000})
    assert manager.admin("POST", CONTAINERS, {"name": "a" * 3_000_000}).code == "body_too_large"
    with manager.connect("127.0.0.1") as sock:
        too_long = {"Content-Length": 200_000, "Expect": "100-continue"}
        too_long["Authorization"] = f"Bearer {manager.operator_token('manager')}"
        sock.sendall(encode_request("POST", CONTAINERS, too_long, host="127.0.0.1"))
        assert sock.recv(12) == b"HTTP/1.1 413"
    expecting = {"Content-Length": 50_000, "Expect": "100-continue"}
    with manager.connect("127.0.0.1") as sock:
        sock.sendall(encode_request("POST", CONTAINERS, expecting, host="127.0.0.1"))
        assert sock.recv(12) == b"HTTP/1.1 401"
