import contextlib
import signal
import tempfile
from pathlib import Path

import click

from tollhouse.commands.options import clean_exit
from tollhouse.demo.stage import DemoError, Stage, staged
from tollhouse.demo.tour import invite, step, tour
from tollhouse.extras import HAS_LEDGER, how_to_install


def _tour_accounts(stage: Stage, stack: contextlib.ExitStack) -> str | None:
    """The account page's URL. It is served, and fees are settled, until `stack` closes."""
    if not HAS_LEDGER:
        step("7. The ledger is skipped", f"It needs an extra: {how_to_install('ledger')}")
        return None
    from tollhouse.demo.accounts import Platform, tour_accounts

    platform = Platform(stage, stack)
    tour_accounts(platform)
    stack.enter_context(platform.settling())
    return platform.url


@click.command("demo")
@click.option("--once", is_flag=True, help="Exit after the tour, rather than keep serving.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: any free port]")
@clean_exit
def command(once: bool, port: int) -> None:
    """Follow a paid call from 402 to both sides' accounts. It needs no Docker and no TEE."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            tempfile.TemporaryDirectory(prefix="tollhouse-") as folder,
            staged(Path(folder), port) as stage,
            contextlib.ExitStack() as stack,
        ):
            tour(stage)
            accounts_url = _tour_accounts(stage, stack)
            if not once:
                invite(stage, accounts_url)
                raise DemoError(f"the manager exited with status {stage.manager.wait()}")
    except DemoError as error:
        raise click.ClickException(str(error)) from error
