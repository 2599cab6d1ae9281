import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.apps import CONFIGURE, HEALTH, LoadedApp
from tests.support.engine import BROWSE, SERVE
from tests.support.manager import encode_request, eventually, read_response


@pytest.fixture(scope="module")
def dearer(engine):
    return engine.publish(9000)


def keep_calling(app, stop, answers):
    """A caller that keeps its connection, and approves whatever price it was last told."""
    price, sock = 5000, app.manager.connect(app.hostname)
    for _ in range(100_000):
        if stop.is_set():
            break
        sock.sendall(encode_request("GET", BROWSE, app.manager.approval(price), host=app.hostname))
        answer = read_response(sock)
        answers.append((price, answer))
        if answer.status == 402:
            price = int(answer.headers["X-Billing-Price"].split()[0])
        elif answer.status == 421:
            sock.close()
            sock = app.manager.connect(app.hostname)
    sock.close()


@pytest.mark.parametrize("workers", [1, 2])
def test_repricing_under_load_has_no_5xx_and_no_unapproved_fee(lone_app, image, dearer, workers):
    app = lone_app(workers=workers, log={"requests": False})
    app.manager.start()
    app.load(image, health_check=HEALTH)
    stop, answers = threading.Event(), []

    def served_at(price):
        seen = len(answers)
        eventually(lambda: sum(p == price and a.status == 200 for p, a in answers[seen:]) >= 20)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling, app, stop, answers) for _ in range(4)]
        try:
            served_at(5000)
            for price, replacement in ((9000, dearer), (5000, image), (9000, dearer)):
                app.load(replacement, health_check=HEALTH)
                served_at(price)
            eventually(lambda: len(app.leftovers()) == 2)  # one container and its network
        finally:
            stop.set()
    for caller in callers:
        caller.result()

    assert Counter(answer.status for _, answer in answers).keys() == {200, 402, 421}
    paid = [(price, answer) for price, answer in answers if answer.status == 200]
    assert all(answer.body == b"%d" % price for price, answer in paid)  # which image answered
    approved = [(answer.headers["X-Billing-Call-Id"], price) for price, answer in paid]
    assert sorted((fee["call_id"], fee["credits"]) for fee in app.fees()) == sorted(approved)


def test_a_call_in_flight_ends_at_its_price_and_its_connection_is_then_turned_away(
    app, image, dearer
):
    app.load(image)
    old = app.container

    def paid(target):
        return encode_request("GET", target, app.manager.approval(5000), host=app.hostname)

    with app.manager.connect(app.hostname) as sock:
        sock.sendall(paid(f"{BROWSE}?hold"))
        eventually(lambda: app.run("test -e /tmp/called")[0] == 0)
        app.load(dearer)
        assert app.pay(9000).body == b"9000"
        old.exec_run(["touch", "/tmp/released"])
        answer = read_response(sock)
        assert (answer.body, answer.charged) == (b"5000", "5000 credits")
        sock.sendall(paid(BROWSE))
        assert read_response(sock).status == 421
        assert sock.recv(1) == b""
    assert [(fee["credits"], fee["image_digest"]) for fee in app.fees()] == [
        (9000, dearer.partition("@")[2]),
        (5000, image.partition("@")[2]),
    ]


def test_a_replaced_app_runs_on_for_a_long_call_without_holding_up_the_next_load(
    deploy, engine, image, dearer
):
    app = LoadedApp(deploy(apps=[], limits={"drain_seconds": 0.1}), engine)
    app.load(image)
    old, approved = app.container, app.manager.approval(5000)
    with app.manager.connect(app.hostname) as sock:
        sock.sendall(encode_request("GET", f"{BROWSE}?hold", approved, host=app.hostname))
        eventually(lambda: app.run("test -e /tmp/called")[0] == 0)
        app.load(dearer)
        app.load(image)
        old.exec_run(["touch", "/tmp/released"])
        assert read_response(sock).charged == "5000 credits"
    eventually(
        lambda: old.id not in [each.id for each in engine.docker.containers.list(sparse=True)]
    )


@pytest.mark.parametrize("order", ["load, freeze", "freeze, load", "load, unload", "load, stop"])
def test_a_replaced_app_does_not_outlast_a_freeze_an_unload_or_the_manager(
    deploy, engine, image, dearer, order
):
    app = LoadedApp(deploy(apps=[], limits={"drain_seconds": 0.1}), engine)
    app.load(image)
    old, approved = app.container, app.manager.approval(5000)
    steps = {
        "load": lambda: app.load(dearer),
        "freeze": app.freeze,
        "unload": app.unload,
        "stop": app.manager.stop,
    }
    with app.manager.connect(app.hostname) as sock:
        sock.sendall(encode_request("GET", f"{BROWSE}?hold", approved, host=app.hostname))
        eventually(lambda: app.run("test -e /tmp/called")[0] == 0)
        for step in order.split(", "):
            steps[step]()
        eventually(lambda: len(app.leftovers()) == (2 if "freeze" in order else 0))
    assert old.id not in [each.id for each in engine.containers(app.name)]
    assert "stop" in order or not app.fees()


def test_a_failed_load_leaves_the_old_app_serving(app, engine, image, dearer):
    app.load(image)
    old = app.container.id
    never = {"http": "http://localhost:8000/absent", "readiness_timeout_seconds": 1}
    for bad, fields, cause in (
        (image.partition("@")[0] + ":latest", {}, "must end with its digest"),
        (image[:-64] + "0" * 64, {}, "cannot pull the image"),
        (engine.publish("9000"), {}, "credits"),
        (dearer, {"command": ["sh", "-c", "exit 3"]}, "exited with status 3"),
        (dearer, {"command": ["/absent"]}, "cannot start the container"),
        (dearer, {"health_check": never}, "did not pass its health check within 1 s"),
    ):
        assert cause in app.try_load(bad, **fields)["error"]
        status = app.status()
        assert (status["image"], status["status"]) == (image, "running")
        assert cause in status["error"]
        assert app.pay().body == b"5000"
        assert app.container.id == old and len(app.leftovers()) == 2
    assert app.manager.admin("GET", "/readyz").status == 200


def test_an_app_with_volumes_is_stopped_first_and_comes_back_if_the_load_fails(app, image, dearer):
    journal = f"trap 'echo stop >>/data/log; exit' TERM; echo start >>/data/log; {SERVE}"
    command = ["sh", "-c", journal.replace("trap exit TERM; ", "")]
    app.load(image, volumes=["data:/data"], command=command)
    app.load(dearer, volumes=["data:/data"], command=command)
    assert app.run("cat /data/log")[1].split() == ["start", "stop", "start"]

    assert "exited" in app.try_load(image, volumes=["data:/data"], command=["true"])["error"]
    app.await_status("running")
    assert app.pay(9000).body == b"9000"


def test_an_app_that_must_be_configured_is_stopped_first(app, image, dearer):
    app.load(image, config_api=CONFIGURE)
    assert app.configure().status == 200
    old = app.container.id
    app.request_load(dearer, config_api=CONFIGURE, command=["sleep", "60"])
    eventually(lambda: app.pay().code == "app_paused")
    eventually(lambda: old not in {each.id for each in app.engine.containers(app.name)})


def test_loads_of_one_name_run_in_turn_and_the_last_wins(app, image, dearer):
    for each in (dearer, image, dearer):
        app.request_load(each)
    assert eventually(app.outcome, 90)["image"] == dearer
    loaded = [line["image"] for line in app.manager.logged("app_loaded") if line["app"] == app.name]
    assert loaded in ([dearer, image, dearer], [dearer, image])  # the log is written behind us
    assert app.pay(9000).body == b"9000"
