"""What 7fb2763 stored, and what it said of it."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from tollhouse.cli import main

SOURCES = Path(__file__).parent / "sources"
STORED = Path(__file__).parent / "7fb2763"
SAID = json.loads((STORED / "said.json").read_bytes())


def upgrade(deploy, **config):
    """Today's manager, started on a copy of the release's state as if that had just stopped."""
    manager = deploy(start=False, apps=[], **config)
    served = {"layout": str(STORED / "image"), "upstream": manager.app.url}
    manager.config["apps"] = [*(entry | served for entry in SAID["containers"]), SAID["retired"]]
    shutil.copytree(STORED / "state", manager.state_dir)
    with closing(sqlite3.connect(manager.state_dir / "fees.db")) as store, store:
        assert store.execute("PRAGMA user_version").fetchone() == (1,)
        for table in ("keys", "kept"):
            store.execute(
                f"UPDATE {table} SET expires = expires + ?", (time.time() - SAID["time"],)
            )
    return manager.start()


def served_by_release(host, manager):
    """A price list names its issuer, whose port is new in each run."""
    return SAID["manifests"][host].replace(SAID["issuer"], manager.issuer.url).encode()


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def without_additions(today, released):
    """`today`, less the fields of JSON objects that the release did not have."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {
            key: without_additions(value, released[key])
            for key, value in today.items()
            if key in released
        }
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_additions, today, released))
    return today
