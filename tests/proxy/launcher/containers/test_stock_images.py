"""What images do that were made for a plain `docker run`."""

import pytest

from tests.support.apps import HEALTH
from tests.support.engine import SERVE
from tests.support.manager import eventually

# As the entry points of nginx, PostgreSQL and Redis do.
ENTRY_POINT = """set -e
mkdir -p /etc /var/cache/app; echo app:x:101:101::/:/bin/sh >/etc/passwd
chown 101:101 /var/cache/app /data /declared; chmod 700 /data; touch /data/by-root
exec su app -c 'touch /var/cache/app/a /data/b /declared/c && exec httpd -f -p 80 -h /www'
"""


def test_an_image_may_chown_write_anywhere_change_user_and_bind_a_low_port(app, engine):
    image = engine.publish(changes=["VOLUME /declared"])
    moved = HEALTH | {"http": "http://localhost/var"}  # which httpd redirects to /var/
    command = ["sh", "-c", f"mkdir /www/var; {ENTRY_POINT}"]
    app.load(image, port=80, volumes=["data:/data"], health_check=moved, command=command)
    assert app.pay().status == 200
    assert app.run("stat -c %u /tmp/called /declared/c") == (0, "101\n101")

    [declared] = [mount["Name"] for mount in app.container.attrs["Mounts"] if "Name" in mount]
    app.unload()
    assert declared not in [volume.name for volume in engine.docker.volumes.list()]


def test_orphans_are_reaped_and_shared_memory_is_as_large_as_the_apps(app, image):
    app.load(image, command=["httpd", "-f", "-p", "8000"], resources={"memory_mb": 512})
    assert app.run("dd if=/dev/zero of=/dev/shm/weights bs=1M count=100")[0] == 0
    assert app.run("df -m /dev/shm")[1].split()[-5] == "512"

    # busybox's httpd reaps for itself, so here the first process is one that does not.
    app.load(image, command=["sh", "-c", "httpd -p 8000; exec sleep 999"])
    eventually(lambda: len(app.leftovers()) == 2)
    orphan = app.run("sh -c 'sleep 0.1 & echo $!'")[1]
    eventually(lambda: app.run(f"test -e /proc/{orphan}")[0] == 1)


def test_an_image_with_an_init_of_its_own_is_the_first_process(app, engine):
    insists = f'[ $$ = 1 ] || {{ echo "fatal: can only run as pid 1" >&2; exit 100; }}; {SERVE}'
    script = f"#!/bin/sh\n{insists}".encode()
    image = engine.publish(files={"init": script, "start": script})
    assert "set `init = false`" in app.try_load(image, command=["/start"])["error"]
    app.load(image, command=["/start"], init=False)
    app.load(image, command=["/init"])


def test_status_says_at_once_where_an_app_listens_instead(app, image):
    elsewhere = "httpd -p 127.0.0.1:8000; exec httpd -f -p 0.0.0.0:3000"
    app.request_load(image, command=["sh", "-c", elsewhere])
    expected = (
        "the app has yet to listen on 0.0.0.0:8000: it listens on 0.0.0.0:3000, 127.0.0.1:8000"
    )
    eventually(lambda: app.status().get("waiting") == expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"health_check": {"http": "http://localhost:8000/up", "readiness_timeout_seconds": 2}},
            "did not pass its health check within 2 s: it answers 404",
        ),
        ({"command": ["sh", "-c", "uvicorn"]}, "status 127 (a command was not found)"),
        ({"command": ["sh", "-c", "mknod /tmp/null c 1 3"]}, "apps have no NET_RAW, MKNOD"),
    ],
)
def test_a_failed_load_says_why(app, image, fields, cause):
    assert cause in app.try_load(image, **fields)["error"]


def test_an_image_is_removed_once_no_load_needs_it_if_we_pulled_it(lone_app, engine, image):
    def present():
        held = {name for each in engine.docker.api.images() for name in each["RepoDigests"] or ()}
        return held & {image, old, new}

    old, new, app = engine.publish(1), engine.publish(2), lone_app()
    app.manager.start()
    app.load(old)
    app.manager.restart()
    app.await_status("running")
    assert app.try_load(new, command=["true"])["status"] == "failed"
    assert present() == {image, old, new}  # the failed load may be put right

    app.load(image)
    eventually(lambda: present() == {image})
    app.unload()
    app.load(old).unload()  # the sweep that removes this one has passed over the test's own
    eventually(lambda: len(app.manager.logged("image_removed")) == 3)
    assert present() == {image}
