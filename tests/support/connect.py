"""`tollhouse connect`, started as a script starts it."""

import json
import secrets
import subprocess
import sys


def connect_command(manager, *options, url=None, secret=None):
    token = manager.folder / "connect.token"
    token.write_text(secret or manager.token())
    command = [sys.executable, "-m", "tollhouse", "connect", url or manager.url]
    return [*command, "--ca", manager.ca, "--token-file", token, *map(str, options)]


class RunningConnect:
    def __init__(self, manager, *options, url=None, prefix=(), secret=None):
        self._log = manager.folder / f"connect-{secrets.token_hex(4)}.log"
        options = "--allow-simulated", "--json", *options
        command = connect_command(manager, *options, url=url, secret=secret)
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([*prefix, *command], stdout=subprocess.PIPE, stderr=log)
        printed = self.process.stdout.readline()
        assert printed, self.log
        self.printed = json.loads(printed)
        self.url, self.api_key = self.printed["url"], self.printed["api_key"]

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=30)
        assert self.process.returncode == 0 and "Traceback" not in self.log, self.log
