"""tollhouse token"""

import asyncio

import click

from tollhouse.client.sign_in.sources import Login
from tollhouse.commands.display import printable
from tollhouse.commands.options import clean_exit


@click.command()
@click.argument("issuer")
@clean_exit
def command(issuer: str) -> None:
    """Print a fresh token of your login at ISSUER, for another program."""
    click.echo(printable(asyncio.run(Login(issuer)())))
