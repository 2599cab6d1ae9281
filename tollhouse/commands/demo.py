import contextlib
import signal
import tempfile
from pathlib import Path

import click

from tollhouse.commands.options import clean_exit
from tollhouse.demo.stage import DemoError, staged
from tollhouse.demo.tour import invite, tour


@click.command("demo")
@click.option("--once", is_flag=True, help="Exit after the tour, rather than keep serving.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: any free port]")
@clean_exit
def command(once: bool, port: int) -> None:
    """Follow a paid call from 402 to the ledger. It needs no Docker and no TEE."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            tempfile.TemporaryDirectory(prefix="tollhouse-") as folder,
            staged(Path(folder), port) as stage,
        ):
            tour(stage)
            if not once:
                invite(stage)
                raise DemoError(f"the manager exited with status {stage.manager.wait()}")
    except DemoError as error:
        raise click.ClickException(str(error)) from error
