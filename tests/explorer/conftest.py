"""`tollhouse explore`, started as a person starts it."""

import contextlib
import os
import subprocess
import sys

import pytest


def command(manager, *options):
    token = manager.folder / "token"
    token.write_text(manager.token())
    files = ["--ca", manager.ca, "--token-file", token]
    return [sys.executable, "-m", "tollhouse", "explore", manager.url, *files, *options]


@pytest.fixture(scope="module")
def explore_command():
    return command


@pytest.fixture(scope="module")
def explore():
    """Gives the link that the command prints."""

    def stop(process):
        process.terminate()
        errors = process.communicate(timeout=30)[1]
        assert process.returncode == 0 and "Traceback" not in errors, errors

    with contextlib.ExitStack() as stack:

        def explore(manager, *options, **environment):
            process = subprocess.Popen(
                command(manager, "--allow-simulated", *options),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | environment,
            )
            stack.callback(stop, process)
            return process.stdout.readline().strip()

        yield explore
