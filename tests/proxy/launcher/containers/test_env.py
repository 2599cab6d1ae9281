"""Secrets reach the app, and nobody else."""

from tests.support.engine import SERVE

SECRET = "open-sesame"


def test_a_declared_value_is_set_survives_a_restart_and_shows_nowhere(lone_app, engine):
    image, app = engine.publish(env=["KEY", "PORT"]), lone_app()
    manager = app.manager.start()
    env = {"KEY": SECRET, "PORT": "1", "EDITION": "other-sesame"}

    failed = app.try_load(image, env=env, command=["sh", "-c", "echo bad key $KEY >&2; exit 1"])
    assert app.logs().body == b"bad key [hidden]\n"
    app.load(image, env=env, command=["sh", "-c", f"echo $KEY; {SERVE}"])
    assert failed["ignored"] == app.status()["ignored"]
    assert failed["ignored"] == [
        '`env`: "PORT" is not set: the name is the manager\'s own',
        '`env`: "EDITION" is not set: the label does not list it in `x-privasys.env`',
    ]
    assert app.logs("stream=stdout&tail_bytes=7").body == b"idden]\n"
    shown = [failed, app.status(), app.request("GET", "/__privasys/manifest").body]
    assert "sesame" not in f"{shown}{manager.log_path.read_text()}"

    manager.restart()
    app.await_status("running")
    assert app.run("echo $KEY $PORT $EDITION") == (0, f"{SECRET} 8000 5000")


def test_a_value_from_a_file_is_not_stored_and_is_read_at_each_start(lone_app, engine):
    app = lone_app()
    manager, key = app.manager, app.manager.folder / "key.txt"
    key.write_text(f"{SECRET}\n")
    entry = app.entry(engine.publish(env=["KEY"]), env={"KEY": {"file": "key.txt"}})
    manager.config["apps"] = [entry]
    manager.start()
    assert app.run("echo $KEY.") == (0, f"{SECRET}.")
    assert SECRET not in (manager.state_dir / "apps.json").read_text()

    manager.kill()  # which leaves the container to be adopted
    key.write_text("rotated")
    manager.start()
    assert app.run("echo $KEY") == (0, "rotated")
