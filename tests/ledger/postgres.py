"""A throwaway PostgreSQL server, for the tests and the benchmark."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg


def find_programs():
    """The folder that holds initdb and postgres, or None."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


class Server:
    def __init__(self, folder):
        self._folder = folder

    def url(self, database):
        return f"postgresql://ledger@/{database}?host={self._folder}"

    def run(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self, options=""):
        name = f"ledger_{uuid.uuid4().hex}"
        self.run(f"CREATE DATABASE {name} {options}")
        return self.url(name)


@contextmanager
def running(programs, *settings):
    """Listens only on a socket in a private folder. PostgreSQL refuses to run as root."""
    with tempfile.TemporaryDirectory(prefix="ledger-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        setup = ["-U", "ledger", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", "-D", "data", *setup], check=True, **options)
        command = [programs / "postgres", "-D", "data", "-k", folder, "-h", ""]
        command += [f"--{setting}" for setting in settings]
        log = Path(folder, "log")
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stderr=errors, **options) as process,
        ):
            try:
                server = Server(folder)
                _wait_until_ready(server, process, log)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)


def _wait_until_ready(server, process, log):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return server.run("SELECT 1")
        except psycopg.OperationalError:
            time.sleep(0.05)
    raise RuntimeError(f"PostgreSQL did not start: {log.read_text()}")
