"""tollhouse browser-client"""

from importlib.resources import files

import click


@click.command("browser-client")
def command() -> None:
    """Print the sealed client for browsers, an ES module."""
    click.echo(files("tollhouse.client").joinpath("sealed.js").read_bytes(), nl=False)
