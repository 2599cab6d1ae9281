import contextlib
import signal
import tempfile
from collections.abc import Iterator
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


@contextlib.contextmanager
def _made(folder: Path | None) -> Iterator[Path]:
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="tollhouse-") as temporary:
            yield Path(temporary)
        return
    try:
        folder.mkdir(0o700)  # a new one, so that nothing of the user's is overwritten
    except OSError as error:
        raise DemoError(f"cannot make the new folder {folder}: {error.strerror}") from error
    yield folder.resolve()


@click.command("demo")
@click.option("--once", is_flag=True, help="Exit after the tour, rather than keep serving.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: any free port]")
@click.option(
    "--folder",
    type=click.Path(path_type=Path),
    help="A new folder for its tokens and state.  [default: a temporary one]",
)
@clean_exit
def command(once: bool, port: int, folder: Path | None) -> None:
    """Follow a paid call from 402 to both sides' accounts. It needs no Docker and no TEE."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            _made(folder) as made,
            staged(made, port) as stage,
            contextlib.ExitStack() as stack,
        ):
            tour(stage)
            accounts_url = _tour_accounts(stage, stack)
            if not once:
                invite(stage, accounts_url)
                raise DemoError(f"the manager exited with status {stage.manager.wait()}")
    except DemoError as error:
        raise click.ClickException(str(error)) from error
