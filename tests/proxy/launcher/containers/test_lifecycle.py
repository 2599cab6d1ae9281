"""Pulls, health, freezes, logs and an app's own routes, on a real engine."""

import base64
import json

import pytest

from tests.support.apps import CONFIGURE, HEALTH
from tests.support.engine import SERVE, address_of
from tests.support.manager import APP_ID, eventually
from tests.support.relays import RegistryRelay

MIB = 1024 * 1024


def test_the_app_is_told_who_it_is(app, image):
    app.load(image, app_id=APP_ID, port=80)
    environment = dict(line.split("=", 1) for line in app.run("env")[1].splitlines())
    assert len(bytes.fromhex(environment["PRIVASYS_CONTAINER_TOKEN"])) == 32
    assert environment.items() >= {
        ("PORT", "80"),
        ("PRIVASYS_CONTAINER_NAME", app.name),
        ("PRIVASYS_APP_ID", APP_ID),
        ("PRIVASYS_IMAGE_DIGEST", image[-64:]),
        ("PRIVASYS_ISSUER", app.manager.issuer.url),
        ("PRIVASYS_AUDIENCE", "privasys-platform"),
        ("PRIVASYS_CONFIGURE_GRANT", "1"),
    }
    assert app.pay().status == 200


def test_an_image_with_no_label_is_free_and_unloading_keeps_fees(app, engine, image):
    app.load(image).pay()
    app.load(engine.publish(labels={}))
    answer = app.pay()
    assert (answer.status, answer.charged) == (200, None)
    app.unload()
    assert (app.status(), app.leftovers(), len(app.fees())) == (None, [], 1)


def test_a_stalled_pull_shows_progress_and_is_cancelled_by_an_unload(new_app, engine, image):
    neighbour, app = new_app().load(image), new_app()
    with RegistryRelay(engine.registry, stall_after=2 * MIB) as relay:
        app.request_load(relay.reference(engine.publish(padding=3 * MIB)))
        assert app.status()["status"] == "pulling"
        progress = eventually(lambda: app.status().get("pull_progress"))
        assert 0 < progress["downloaded_bytes"] <= 2 * MIB < progress["total_bytes"]
        assert neighbour.pay().status == 200
        app.unload()
        assert (app.status(), app.leftovers()) == (None, [])
        assert app.load(image).pay().status == 200  # the cancelled load no longer has the turn


def test_a_pull_that_stays_stalled_fails(lone_app, engine):
    app = lone_app(containers={"pull_stall_seconds": 1})
    app.manager.start()
    with RegistryRelay(engine.registry, stall_after=MIB) as relay:
        outcome = app.try_load(relay.reference(engine.publish(padding=MIB)))
    assert outcome["error"] == "the pull made no progress for 1 s"


def test_a_private_registry_works_and_its_password_shows_nowhere(lone_app, engine):
    app = lone_app()
    manager = app.manager.start()
    login = {"username": "puller", "password": "open-sesame"}
    with RegistryRelay(engine.registry, login="puller:open-sesame") as relay:
        image = relay.reference(engine.publish())
        outcomes = [
            app.try_load(image),
            app.try_load(image, registry_auth=login | {"password": "wrong-sesame"}),
            app.try_load(image, registry_auth=login),
        ]
        assert [outcome["status"] for outcome in outcomes] == ["failed", "failed", "running"]
        shown = [outcomes, app.container.attrs, app.request("GET", "/__privasys/manifest").body]
        manager.stop()
        assert "sesame" not in f"{shown}{manager.log_path.read_text()}"

        engine.docker.images.remove(image)
        manager.start()
        app.await_status("running")


def test_health_is_reported_and_an_unwell_app_keeps_its_traffic(app, image):
    app.load(image, health_check=HEALTH)
    assert app.status()["status"] == "healthy"
    container = app.container.id
    app.run("rm /www/healthz")
    app.await_status("unhealthy")
    assert app.manager.admin("GET", "/readyz").status == 503
    assert app.pay().status == 200
    app.run("touch /www/healthz")
    app.await_status("healthy")
    assert app.container.id == container


def test_an_app_that_is_never_healthy_is_unloaded_at_its_deadline(app, image):
    check = HEALTH | {"http": "http://localhost:8000/absent", "readiness_timeout_seconds": 3}
    app.request_load(image, config_api=CONFIGURE, health_check=check)
    app.await_status("failed")
    assert "within 3 s" in app.status()["error"]
    eventually(lambda: app.leftovers() == [])


@pytest.mark.parametrize("how", ["kill", "remove"])
def test_a_dead_app_is_restarted_afresh_at_a_new_address(app, image, how):
    app.load(image, config_api=CONFIGURE)
    app.configure()
    old = app.container
    old.kill() if how == "kill" else old.remove(force=True)
    eventually(lambda: app.status().get("awaiting_config"), 90)
    assert app.container.attrs["Image"] == old.attrs["Image"]
    assert address_of(app.container) != address_of(old)
    assert len(app.leftovers()) == 2
    assert app.pay().code == "awaiting_config"
    app.configure()
    assert app.pay().status == 200


def test_a_freeze_pauses_the_process_and_outlasts_a_reload(app, image):
    app.load(image, health_check=HEALTH)
    for _ in range(2):
        app.freeze()
    assert (app.status()["status"], app.container.status) == ("frozen", "paused")
    refusal = app.pay()
    assert (refusal.status, refusal.json()["error"]) == (503, "app paused: credits_exhausted")

    app.load(image, health_check=HEALTH)
    eventually(lambda: len(app.leftovers()) == 2)
    assert (app.pay().status, app.container.status) == (503, "paused")
    app.freeze(False)
    assert (app.pay().status, len(app.fees())) == (200, 1)


def test_an_owner_reads_the_end_of_either_stream(app, image):
    app.load(image, command=["sh", "-c", f"echo to stdout; echo '<b>to stderr' >&2; {SERVE}"])
    eventually(lambda: app.logs("stream=stdout").body == b"to stdout\n")
    assert app.logs("stream=stdout&tail_bytes=4").body == b"out\n"
    answer = app.logs("tail_bytes=99999999")
    assert answer.body.startswith(b"<b>to stderr\n")
    assert answer.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


def test_only_the_owner_learns_what_a_failed_app_printed(app, image):
    outcome = app.try_load(image, command=["sh", "-c", "echo no database >&2; exit 1"])
    assert outcome["error"] == "the app exited with status 1 before it was ready"
    assert app.logs().body == b"no database\n"
    assert app.logs(subject="payer").status == 403


def test_an_app_lifts_its_own_gate_and_no_other(new_app, image):
    app, other = (new_app().load(image, config_api=CONFIGURE) for _ in range(2))
    others_token = other.run("echo $PRIVASYS_CONTAINER_TOKEN")[1]
    assert "401" in app.call_manager("config-complete", token=others_token)
    assert "403" in app.call_manager("", path=f"/api/v1/containers/{other.name}/config-complete")
    assert app.pay().code == "awaiting_config"
    for _ in range(2):
        assert json.loads(app.call_manager("config-complete")) == {"status": "ok"}
    assert (app.pay().status, other.pay().code) == (200, "awaiting_config")


def test_an_app_adds_extensions_under_its_own_arc_only(app, image):
    def extend(oid, value):
        document = {"oid": oid, "value_b64": base64.b64encode(value).decode()}
        return app.call_manager("attestation-extensions", json.dumps(document))

    app.load(image)
    assert json.loads(app.call_manager("config-complete")) == {"status": "ok", "frozen": "false"}
    assert json.loads(extend("1.3.6.1.4.1.65230.5.4.7", b"tools")) == {"status": "ok"}
    assert app.extension("1.3.6.1.4.1.65230.5.4.7") == b"tools"

    extend("1.3.6.1.4.1.65230.4.2", b"another digest")
    assert app.extension("1.3.6.1.4.1.65230.4.2").hex() == image[-64:]
    for oid, value in (("1.x", b"a"), ("1", b""), ("1", bytes(17_000))):
        assert "400" in extend(oid, value)

    app.unload()
    assert app.load(image).extension("1.3.6.1.4.1.65230.5.4.7") is None


def test_a_restarted_app_waits_for_its_owner_beyond_the_readiness_deadline(app, image):
    check = HEALTH | {"http": "http://localhost:8000/ready", "readiness_timeout_seconds": 5}
    once = f"[ -e /data/ran ] || touch /www/ready; touch /data/ran; {SERVE}"
    fields = {"config_api": CONFIGURE, "volumes": ["data:/data"], "command": ["sh", "-c", once]}
    app.load(image, health_check=check | {"retries": 60}, **fields).await_status("healthy")
    app.container.kill()
    app.await_status("unhealthy")  # after 60 checks, which take longer than the deadline
    assert app.configure().status == 200
