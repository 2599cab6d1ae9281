"""What survives a restart, a crash, and the loss of the engine."""

import json

import pytest

from tests.support.apps import CONFIGURE, CONTAINERS, LoadedApp
from tests.support.engine import BROWSE
from tests.support.manager import encode_request, eventually, read_response
from tests.support.relays import EngineRelay


@pytest.fixture
def relay(engine, tmp_path_factory):
    relay = EngineRelay(tmp_path_factory.mktemp("relay") / "sock")
    yield relay
    relay.close()


def test_loads_and_freezes_survive_a_restart(lone_app, engine, image):
    app = lone_app()
    manager = app.manager
    manager.config["apps"] = [app.entry(image)]
    manager.start()
    app.load(engine.publish(9000))
    frozen = LoadedApp(manager, engine).load(image)
    frozen.freeze(reason="overdue")

    assert manager.stop() == 0
    assert app.leftovers() + frozen.leftovers() == []
    manager.start()
    app.await_status("running")
    frozen.await_status("frozen")
    assert app.pay(9000).body == b"9000"
    assert (frozen.pay().json()["error"], frozen.container.status) == (
        "app paused: overdue",
        "paused",
    )


def test_after_a_crash_live_apps_are_adopted_and_nothing_else_is_left(
    lone_app, new_app, engine, image
):
    someone_elses = new_app().load(image)
    untouched = someone_elses.container.id
    alive = lone_app()
    manager = alive.manager
    dead, half_loaded, dropped, edited = (LoadedApp(manager, engine) for _ in range(4))
    manager.config["apps"] = [dropped.entry(image), edited.entry(image)]
    manager.start()
    alive.load(image, config_api=CONFIGURE).configure()
    alive.call_manager("attestation-extensions", '{"oid": "1", "value_b64": "a2V5"}')
    dead.load(image)
    half_loaded.request_load(image, command=["sleep", "600"])
    eventually(lambda: [each for each in half_loaded.leftovers() if each.attrs.get("State")])
    before = {app: app.container.id for app in (alive, dead, edited)}

    copy = engine.docker.containers.create(alive.container.commit(), labels={"tollhouse.app": "a"})

    manager.kill()
    dead.container.kill()
    manager.config["apps"] = [edited.entry(image, egress=False)]
    manager.start()

    for app in before:
        app.await_status("running")
        assert app.pay().status == 200
        assert (app.container.id == before[app]) == (app is alive)
        assert len(app.leftovers()) == 2
    assert alive.extension("1.3.6.1.4.1.65230.5.4.1") == b"key"
    assert json.loads(alive.call_manager("config-complete")) == {"status": "ok"}
    eventually(lambda: half_loaded.leftovers() + dropped.leftovers() == [], 60)
    assert (someone_elses.container.id, someone_elses.pay().status) == (untouched, 200)
    assert manager.stop() == 0
    copy.remove()  # it has our labels, from its image, and is still there


def test_a_silent_or_absent_engine_holds_up_no_call(lone_app, engine, image, relay):
    app = lone_app(prefix=relay.prefix)
    manager = app.manager.start()
    app.load(image)
    container = app.container.id

    relay.mode = "silent"
    waiting = [LoadedApp(manager, engine) for _ in range(40)]  # more than any thread pool holds
    for other in waiting:
        other.request_load(image)
    assert app.pay().status == 200
    assert len(app.fees()) == 1
    for other in waiting:
        assert other.status()["status"] == "pulling"
        other.unload()

    relay.mode = "absent"
    assert "no answer from the Docker engine" in app.try_load(image)["error"]
    assert app.pay().status == 200
    relay.mode = "up"
    assert app.container.id == container
    manager.stop()


def test_an_unload_without_the_engine_still_cuts_the_calls_of_a_replaced_app(
    lone_app, image, relay
):
    app = lone_app(prefix=relay.prefix, limits={"drain_seconds": 0.1})
    manager = app.manager.start()
    app.load(image)
    with manager.connect(app.hostname) as sock:
        sock.sendall(encode_request("GET", f"{BROWSE}?hold", manager.approval(), host=app.hostname))
        eventually(lambda: app.run("test -e /tmp/called")[0] == 0)
        app.load(image)
        relay.mode = "absent"
        assert manager.admin("DELETE", f"{CONTAINERS}/{app.name}").code == "unload_failed"
        assert read_response(sock).code == "app_failed"
    relay.mode = "up"
    manager.stop()
    assert app.leftovers() == []


def test_a_stored_load_waits_for_the_engine_but_a_configured_one_ends_the_start(
    lone_app, image, relay
):
    app = lone_app(prefix=relay.prefix)
    manager = app.manager.start()
    app.load(image)
    manager.stop()

    relay.mode = "absent"
    manager.start()
    eventually(lambda: "no answer from the Docker engine" in app.status().get("error", ""))
    relay.mode = "up"
    app.await_status("running")
    manager.stop()

    relay.mode = "absent"
    manager.config["apps"] = [app.entry(image)]
    manager.spawn()
    assert manager.process.wait(60) == 1
    assert f'app "{app.name}": cannot pull the image: no answer' in manager.log_path.read_text()


def test_a_dead_apps_address_stays_its_own_while_the_manager_still_uses_it(
    lone_app, new_app, image, relay
):
    app = lone_app(prefix=relay.prefix, limits={"connect_seconds": 1})
    manager = app.manager.start()
    app.load(image)
    (network,) = app.engine.networks(app.name)

    relay.mode = "absent"  # so that the manager cannot learn of the death
    app.container.remove(force=True)
    newcomer = new_app().load(image)
    assert app.pay().code == "app_unreachable"
    assert newcomer.run("test -e /tmp/called")[0] == 1
    assert app.engine.networks(app.name) == [network]

    relay.mode = "up"
    eventually(lambda: app.pay().status == 200, 90)
    assert len(app.fees()) == 1
    manager.stop()
