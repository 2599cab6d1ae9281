"""tollhouse explore"""

import asyncio
import socket
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import click

from tollhouse.commands.display import showing_failure
from tollhouse.commands.options import Connection, connection_options
from tollhouse.explorer.server import serving
from tollhouse.explorer.session import Session
from tollhouse.loopback import stop_signal


@click.command()
@click.argument("url")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free port.")
@click.option(
    "--budget",
    type=click.IntRange(0),
    metavar="CREDITS",
    help="The most to pay in all. Each priced call needs your consent in any case.",
)
@click.option(
    "--open/--no-open",
    "open_browser",
    default=lambda: sys.stdout.isatty(),
    help="Open the page in a browser. Default: on a terminal.",
)
@connection_options
def command(
    url: str, port: int, budget: int | None, open_browser: bool, connection: Connection
) -> None:
    """Verify the app at URL, and try its tools on a local page."""
    with showing_failure(as_json=False), tempfile.TemporaryDirectory() as private:
        asyncio.run(_run(url, connection, port, budget, Path(private) if open_browser else None))


async def _run(
    url: str, connection: Connection, port: int, budget: int | None, private: Path | None
) -> None:
    async with connection.async_client(url) as client:
        if (await client.attest()).served is None:
            raise click.ClickException("that is a manager's own address; name an app's host")
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise click.ClickException(f"cannot listen on port {port}: {error.strerror}") from None
        stopped = stop_signal()
        async with serving(Session(client, budget), listener) as link:
            click.echo(link)
            click.echo("Whoever has this link can spend as you until you press Ctrl-C.", err=True)
            if private:
                _open_page(link, private)
            await stopped.wait()


def _open_page(url: str, private: Path) -> None:
    """Through a file, because every user of the machine can read a browser's command line."""
    page = private / "explorer.html"
    page.write_text(f'<meta http-equiv="refresh" content="0;url={url}">', encoding="utf-8")
    threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
