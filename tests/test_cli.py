"""Each command imports only what it uses, which is most of the time that it takes."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from tollhouse.cli import COMMANDS, main


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("main(['--help'], standalone_mode=False)", {"tollhouse.commands"}),
        ("import tollhouse.commands.call; from tollhouse import Client", {"aiohttp", "oauthlib"}),
        ("import tollhouse.commands.ledger.reports", {"cryptography", "OpenSSL"}),
        ("import tollhouse.proxy.run.worker_process", {"aiohttp"}),
    ],
)
def test_slow_imports_are_left_out(code, unwanted):
    program = f"import sys; from tollhouse.cli import main; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "click" in loaded and not unwanted & set(loaded)


def test_each_command_is_listed_with_its_whole_summary_and_has_its_own_help():
    listed = CliRunner().invoke(main, ["--help"]).stdout
    for name, summary in COMMANDS.items():
        assert summary in listed
        assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0
