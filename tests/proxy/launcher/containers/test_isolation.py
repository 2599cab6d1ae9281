"""Each promise of isolation, tried from inside an app's container."""

from urllib.parse import urlsplit

import pytest

from tests.support.apps import CONTAINERS
from tests.support.engine import SERVE
from tests.support.manager import eventually
from tests.support.networks import check_confinement, host_addresses


@pytest.fixture(scope="module")
def manager_options():
    return {"apps": [], "listen": "0.0.0.0:0", "containers": {"processes": 64}}


def test_an_app_reaches_only_the_outside_and_with_no_egress_not_even_that(new_app, image, outside):
    check_confinement(new_app().load(image), new_app().load(image, egress=False), outside)


def test_the_listener_refuses_apps_even_without_the_firewall(lone_app, image, outside):
    app = lone_app(listen="0.0.0.0:0", containers={"firewall": False})
    manager = app.manager.start()
    app.load(image)
    listener = {(address, manager.port) for address in host_addresses(outside, app)}
    assert app.reachable(listener) == listener
    eventually(
        lambda: (
            manager.metric("tollhouse_connections_refused_total", reason="app_network")
            == len(listener)
        )
    )


def test_no_app_runs_if_the_firewall_cannot_be_raised(lone_app, image):
    app = lone_app(prefix=("setpriv", "--bounding-set=-net_admin"))
    app.manager.start()
    assert "root or CAP_NET_ADMIN" in app.try_load(image)["error"]
    assert app.leftovers() == []


def test_an_app_has_only_its_own_two_management_routes(new_app, image):
    app, other = new_app().load(image), new_app().load(image)
    operator = app.manager.operator_token()
    for path in ("/api/v1/api-fees", CONTAINERS, f"{CONTAINERS}/{other.name}/freeze"):
        assert "404" in app.call_manager("", '{"frozen": true}', token=operator, path=path)
    urls = [urlsplit(each.run("echo $PRIVASYS_MANAGER_URL")[1]) for each in (app, other)]
    own, others = ((url.hostname, url.port) for url in urls)
    assert app.reachable([own, others]) == {own}


def test_an_app_has_no_privileges_no_socket_and_no_published_port(app, image):
    app.load(image)
    status = dict(line.split(":", 1) for line in app.run("cat /proc/1/status")[1].splitlines())
    dockers_default, net_raw, mknod, setfcap = 0xA80425FB, 1 << 13, 1 << 27, 1 << 31
    assert int(status["CapBnd"], 16) == dockers_default - net_raw - mknod - setfcap
    assert int(status["NoNewPrivs"]) == 1
    assert "not permitted" in app.run("ip link set eth0 down")[1]
    assert "denied" in app.run("mount -t tmpfs x /tmp")[1]
    assert app.run("find / -path /proc -prune -o -type s -print 2>/dev/null")[1] == ""
    assert not any(app.container.ports.values())


def test_an_app_gets_no_more_than_its_resources(app, image):
    app.load(image, resources={"memory_mb": 32, "vcpus": 0.5})
    fill = "dd if=/dev/zero of=/dev/null count=1 bs="
    assert (app.run(f"{fill}4M")[0], app.run(f"{fill}64M")[0]) == (0, 137)
    quota = app.run("cd /sys/fs/cgroup; cat cpu.max cpu*/cpu.cfs_quota_us 2>/dev/null")[1]
    assert quota.split()[0] == "50000"  # microseconds in each 100,000
    assert "can't fork" in app.run("for i in $(seq 100); do sleep 2 >&- 2>&- & done")[1]


def test_volumes_stay_in_the_apps_own_directory(new_app, engine, tmp_path):
    image = engine.publish(user="1234")
    app, other = new_app(), new_app()
    other.load(image, volumes=["data:/data"])
    others_data = app.manager.state_dir / "apps" / other.name / "data"
    plant = f"ln -s {others_data} /data/link; echo kept >/data/note; {SERVE}"
    app.load(image, volumes=["data:/data"], command=["sh", "-c", plant])

    for source, cause in (
        (tmp_path, "outside the app's own directory"),
        (others_data, "outside the app's own directory"),
        (f"../{other.name}/data", "leaves the app's own directory"),
        ("data/link", "symbolic link"),
    ):
        assert cause in app.try_load(image, volumes=[f"{source}:/taken"])["error"]

    app.load(image, volumes=["data:/data:ro"])
    assert app.run("cat /data/note") == (0, "kept")
    assert "Read-only" in app.run("touch /data/more")[1]


def test_a_link_planted_while_the_old_app_stops_is_not_followed(app, image, tmp_path):
    plant = SERVE.replace("trap exit", f"trap 'ln -s {tmp_path} /data/late; exit'")
    app.load(image, volumes=["data:/data"], command=["sh", "-c", plant])
    assert "symbolic link" in app.try_load(image, volumes=["data/late:/taken"])["error"]
